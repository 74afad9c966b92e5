package main

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// A contender is a load and, for each round so far, how its server did under it.
type contender struct {
	load load
	// daemon, if set, has its CPU time measured.
	daemon *daemon
	// around, if set, runs each measurement under conditions of its own.
	around func(measurement func() error) error

	rate, p99, cpu series // a second, in milliseconds, and in microseconds a request
}

// under returns a contender for a load on d.
func (d *daemon) under(l load) *contender { return &contender{load: l, daemon: d} }

// compare measures the contenders in interleaved rounds.
func (b *bench) compare(ctx context.Context, contenders ...*contender) error {
	var measures []measure
	for _, c := range contenders {
		measures = append(measures, func() (float64, error) {
			measurement := func() error { return c.measure(ctx, b.span) }
			if c.around != nil {
				return 0, c.around(measurement)
			}
			return 0, measurement()
		})
	}
	if _, err := b.interleave(measures...); err != nil {
		return err
	}
	for _, c := range contenders {
		c.rate, c.p99, c.cpu = c.rate[1:], c.p99[1:], c.cpu[1:] // the round that warms up
	}
	return nil
}

func (c *contender) measure(ctx context.Context, span time.Duration) error {
	latencies := make(series, 0, 1<<18)
	c.load.observe = func(d time.Duration) { latencies = append(latencies, milliseconds(d)) }
	before := c.daemon.cpuTime()
	rate, err := c.load.rate(ctx, span)
	if err != nil {
		return err
	}
	cpu := float64((c.daemon.cpuTime() - before).Microseconds()) / float64(len(latencies))
	c.rate, c.p99, c.cpu = append(c.rate, rate), append(c.p99, latencies.quantile(0.99)), append(c.cpu, cpu)
	return nil
}

func (c *contender) String() string {
	text := fmt.Sprintf("%.0f/s (p99 %.2f ms", c.rate.median(), c.p99.median())
	if cpu := c.cpu.median(); cpu > 0 {
		text += fmt.Sprintf(", CPU %.1f µs", cpu)
	}
	return text + ")"
}

// against gives c's rate as a multiple of other's.
func (c *contender) against(other *contender, what string, atLeast float64) row {
	r := ratioRow(what, c.rate, other.rate, atLeast)
	r.detail = fmt.Sprintf("%v and %v", c, other)
	return r
}

// cpuTime is what the daemon has used so far, or zero if that is not known.
func (d *daemon) cpuTime() time.Duration {
	if d == nil {
		return 0
	}
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", d.process.Pid()))
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(fields) < 13 {
		return 0
	}
	user, _ := strconv.Atoi(fields[11])
	system, _ := strconv.Atoi(fields[12])
	return time.Duration(user+system) * 10 * time.Millisecond // the unit of /proc
}
