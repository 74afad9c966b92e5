package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"time"

	"github.com/tokend/tokend/shadow"
)

// scale stores its tokens with --scheme sha256: 100,000 argon2id hashes would
// take an hour to make, and a hit costs the same whatever the scheme.
func (b *bench) scale(ctx context.Context) ([]row, error) {
	var (
		daemons      []*daemon
		rates, waits []measure
	)
	for _, tokens := range []int{100_000, 10_000} {
		d, err := b.startDaemon(ctx, tokens, shadow.NewSHA256Credential)
		if err != nil {
			return nil, err
		}
		if err := d.warm(ctx, d.accounts); err != nil {
			return nil, err
		}
		// In the order in which they were cached, neighbours would be near in memory too.
		rand.Shuffle(tokens, func(i, j int) { d.accounts[i], d.accounts[j] = d.accounts[j], d.accounts[i] })
		wait, err := d.waitAfterEdit()
		if err != nil {
			return nil, err
		}
		daemons = append(daemons, d)
		rates, waits = append(rates, b.rateOf(ctx, httpLoad(d.Socket, authPath, 32, d.accounts...))), append(waits, wait)
	}
	large, warmed := daemons[0], time.Now()
	before, err := large.status(ctx)
	if err != nil {
		return nil, err
	}
	got, err := b.interleave(append(rates, waits...)...)
	if err != nil {
		return nil, err
	}
	after, err := large.status(ctx)
	if err != nil {
		return nil, err
	}
	hits, misses := float64(after.Cache.Hits-before.Cache.Hits), float64(after.Cache.Misses-before.Cache.Misses)
	// The peak must include a save. A single round only shows that the scenario runs.
	if b.rounds > 1 {
		if err := large.awaitSave(ctx, warmed); err != nil {
			return nil, err
		}
	}
	memory, err := large.peakMemory("peak memory with 100,000")
	return []row{
		ratioRow("rate of hits", got[0], got[1], 0.85),
		{what: "share of requests that hit", value: hits / (hits + misses), atLeast: 0.85, detail: fmt.Sprintf("%.0f misses", misses)},
		{
			what: "wait after an edit", value: got[2].over(got[3]), unit: "x", atMost: 15,
			detail: fmt.Sprintf("%.0f ms and %.0f ms", got[2].median(), got[3].median()),
		},
		memory,
	}, err
}

// waitAfterEdit measures the first request after a rename that adds or removes
// one token. It renames by itself, since the CLI waits for the daemon's reload.
func (d *daemon) waitAfterEdit() (measure, error) {
	without, err := os.ReadFile(d.File)
	if err != nil {
		return nil, err
	}
	token, err := d.Run("", "create", "extra", "--scheme", "sha256")
	if err != nil {
		return nil, err
	}
	with, err := os.ReadFile(d.File)
	type version struct {
		text   []byte
		status string
	}
	now, next := version{with, "200"}, version{without, "401"}
	ask := httpLoad(d.Socket, authPath, 1, account{secret: token})
	return func() (float64, error) {
		now, next = next, now
		ask.check = httpStatus(now.status)
		if err := os.WriteFile(d.File+".next", now.text, 0o640); err != nil {
			return 0, err
		}
		if err := os.Rename(d.File+".next", d.File); err != nil {
			return 0, err
		}
		wait, err := ask.once()
		return milliseconds(wait), err
	}, err
}
