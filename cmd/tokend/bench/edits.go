package main

import (
	"context"
	"fmt"
	"time"
)

func (b *bench) edits(ctx context.Context) ([]row, error) {
	const connections, batches, perBatch = 64, 5, 10
	d, err := b.startDaemon(ctx, connections, defaultArgon2id)
	if err != nil {
		return nil, err
	}
	if err := d.warm(ctx, d.accounts); err != nil {
		return nil, err
	}
	before, err := d.status(ctx)
	if err != nil {
		return nil, err
	}

	verbs := []string{"create", "delete"}
	idle, flooded := map[string]series{}, map[string]series{}
	batch := func(times map[string]series) error {
		for _, verb := range verbs {
			for i := range perBatch {
				began := time.Now()
				if _, err := d.Run("", verb, fmt.Sprintf("new-%d", i)); err != nil {
					return err
				}
				times[verb] = append(times[verb], milliseconds(time.Since(began)))
			}
		}
		return nil
	}
	accepted := 0
	for range batches {
		if err := batch(idle); err != nil {
			return nil, err
		}
		replies, err := httpLoad(d.Socket, authPath, connections, d.accounts...).during(ctx, func() error { return batch(flooded) })
		if err != nil {
			return nil, err
		}
		accepted += replies
	}
	after, err := d.status(ctx)
	if err != nil {
		return nil, err
	}
	if after.Hashes != before.Hashes {
		return nil, fmt.Errorf("untouched tokens were hashed again, %d times", after.Hashes-before.Hashes)
	}

	var rows []row
	for _, verb := range verbs {
		busy, quiet := flooded[verb].quantile(0.95), idle[verb].quantile(0.95)
		rows = append(rows, row{
			what: verb + ", p95 in the flood against idle", value: busy / quiet, unit: "x", atMost: 3,
			detail: fmt.Sprintf("%.1f ms and %.1f ms", busy, quiet),
		})
	}
	return append(rows,
		row{what: "valid requests, every one accepted", value: float64(accepted)},
		row{what: "untouched tokens hashed again", value: float64(after.Hashes - before.Hashes)},
	), nil
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
