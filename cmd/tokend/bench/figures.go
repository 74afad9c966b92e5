package main

import (
	"context"
	"fmt"
	"math"
	"os"
	"slices"
	"text/tabwriter"
)

// A series has one measurement for each round.
type series []float64

// A measure takes one.
type measure func() (float64, error)

func (b *bench) rateOf(ctx context.Context, l load) measure {
	return func() (float64, error) { return l.rate(ctx, b.span) }
}

// interleave takes each measure once a round, so that the machine's noise falls
// on all alike. The order rotates from round to round, and round zero only warms up.
func (b *bench) interleave(measures ...measure) ([]series, error) {
	all := make([]series, len(measures))
	for round := range b.rounds + 1 {
		for step := range measures {
			i := (round + step) % len(measures)
			value, err := measures[i]()
			if err != nil {
				return nil, err
			}
			if round > 0 {
				all[i] = append(all[i], value)
			}
		}
	}
	return all, nil
}

// quantile returns the least value that a share q of the series does not exceed.
func (s series) quantile(q float64) float64 {
	return slices.Sorted(slices.Values(s))[int(math.Ceil(q*float64(len(s))))-1]
}

func (s series) median() float64 { return s.quantile(0.5) }

// over returns the median of the ratios within each round.
func (s series) over(other series) float64 {
	ratios := make(series, len(s))
	for i := range s {
		ratios[i] = s[i] / other[i]
	}
	return ratios.median()
}

// A row is one result, with its target if it has one.
type row struct {
	what            string
	value           float64
	unit            string
	atLeast, atMost float64 // zero for no bound
	detail          string
}

// ratioRow compares two rates.
func ratioRow(what string, ours, theirs series, atLeast float64) row {
	return row{
		what: what, value: ours.over(theirs), unit: "x", atLeast: atLeast,
		detail: fmt.Sprintf("%.0f/s and %.0f/s", ours.median(), theirs.median()),
	}
}

func (r row) target() (target, outcome string) {
	outcome = "met"
	if r.value < r.atLeast || r.atMost > 0 && r.value > r.atMost || math.IsNaN(r.value) {
		outcome = "MISSED"
	}
	switch {
	case r.atLeast > 0:
		return fmt.Sprintf("at least %g", r.atLeast), outcome
	case r.atMost > 0:
		return fmt.Sprintf("at most %g", r.atMost), outcome
	}
	return "", ""
}

func printRows(title string, rows []row) {
	fmt.Printf("\n%s\n", title)
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, r := range rows {
		decimals := 2
		if r.value >= 100 || r.value == math.Trunc(r.value) {
			decimals = 0
		}
		target, outcome := r.target()
		fmt.Fprintf(table, "  %s\t%.*f %s\t%s\t%s\t%s\n", r.what, decimals, r.value, r.unit, target, outcome, r.detail)
	}
	table.Flush()
}
