package main

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokend/tokend/shadow"
)

// largeCLI times whole commands, each with a daemon of its own version that
// serves the store and has saved last use.
func (b *bench) largeCLI(ctx context.Context) ([]row, error) {
	const tokens, parallel = 100_000, 32
	var (
		daemons  []*daemon
		measures []measure
		next     atomic.Int64
	)
	run := func(d *daemon, verb string) error {
		_, err := d.Run("", verb, d.accounts[next.Add(997)%tokens].id)
		return err
	}
	for _, start := range []starter{b.startDaemon, b.startRelease} {
		d, err := start(ctx, tokens, shadow.NewSHA256Credential)
		if err != nil {
			return nil, err
		}
		if err := d.awaitSave(ctx, time.Time{}); err != nil {
			return nil, err
		}
		daemons = append(daemons, d)
		for _, verb := range []string{"delete", "show"} {
			measures = append(measures, func() (float64, error) {
				began := time.Now()
				err := run(d, verb)
				took := milliseconds(time.Since(began))
				if err == nil {
					err = httpLoad(d.Socket, authPath, 1, d.accounts[0]).settle() // or its reload would slow the next command
				}
				return took, err
			})
		}
	}
	times, err := b.interleave(measures...)
	if err != nil {
		return nil, err
	}
	var rows []row
	for i, verb := range []string{"delete", "show"} {
		ours, theirs := times[i], times[2+i]
		rows = append(rows, row{
			what: "speed of " + verb + ", against the release", value: theirs.over(ours), unit: "x", atLeast: 5,
			detail: fmt.Sprintf("%.0f ms and %.0f ms", ours.median(), theirs.median()),
		})
	}

	var (
		deletes sync.WaitGroup
		done    atomic.Int64
	)
	began := time.Now()
	for range parallel {
		deletes.Go(func() {
			if run(daemons[0], "delete") == nil {
				done.Add(1)
			}
		})
	}
	deletes.Wait()
	return append(rows, row{
		what: "of 32 parallel deletes, those that succeed", value: float64(done.Load()), atLeast: parallel,
		detail: fmt.Sprintf("in %.1f s", time.Since(began).Seconds()),
	}), nil
}
