package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/tokend/tokend/shadow"
)

func (b *bench) guessing(ctx context.Context) ([]row, error) {
	// Each flooded round, and the one that warms up, needs a token that is still cold.
	const warmTokens, kinds = 8, 3
	d, err := b.startDaemon(ctx, warmTokens+kinds*(b.rounds+1), defaultArgon2id)
	if err != nil {
		return nil, err
	}
	// In a store of generated tokens alone, guesses would cost no hash at all.
	if _, err := d.Run("a chosen secret", "create", "legacy", "--secret-stdin"); err != nil {
		return nil, err
	}
	warm, cold := d.accounts[:warmTokens], d.accounts[warmTokens:]
	if err := d.warm(ctx, warm); err != nil {
		return nil, err
	}
	valid := b.rateOf(ctx, httpLoad(d.Socket, authPath, 32, warm...))

	var coldWaits series
	guesses := 0
	var sent [kinds]series // guesses a second
	flooded := func(kind int, guess func(n string) account) measure {
		flood := load{socket: d.Socket, connections: 200, check: httpStatus("401", "429"), request: func(buf []byte, _ int) []byte {
			guesses++
			return httpRequest(buf, authPath, guess(strconv.Itoa(guesses)))
		}}
		return func() (rate float64, err error) {
			began, before := time.Now(), guesses
			var lasted time.Duration
			_, err = flood.during(ctx, func() (err error) {
				defer func() { lasted = time.Since(began) }()
				time.Sleep(b.span / 10) // for the queue to fill
				if rate, err = valid(); err != nil {
					return err
				}
				wait, err := httpLoad(d.Socket, authPath, 1, cold[0]).once()
				cold, coldWaits = cold[1:], append(coldWaits, wait.Seconds())
				return err
			})
			sent[kind] = append(sent[kind], float64(guesses-before)/lasted.Seconds())
			return rate, err
		}
	}
	rates, err := b.interleave(valid,
		flooded(0, func(n string) account { return account{"user-" + n, "guess-" + n} }),
		flooded(1, func(n string) account { return account{"legacy", "guess-" + n} }),
		flooded(2, func(string) account { return account{secret: string(shadow.GenerateToken())} }))
	if err != nil {
		return nil, err
	}
	kept := func(kind int, what string) row {
		r := ratioRow(what, rates[1+kind], rates[0], 0.4)
		r.detail += fmt.Sprintf(", under %.0f guesses/s", sent[kind].median())
		return r
	}
	status, err := d.status(ctx)
	if err != nil {
		return nil, err
	}
	if int(status.Hashes) <= len(d.accounts) {
		return nil, errors.New("the guesses cost no hash, so they were no load")
	}
	memory, err := d.peakMemory("peak memory")
	return []row{
		kept(0, "warm tokens' rate, each guess at another id"),
		kept(1, "warm tokens' rate, all guesses at one id"),
		// These cost no hash and get a prompt 401, so they weigh what 200 more valid callers would.
		kept(2, "warm tokens' rate, made-up generated tokens"),
		{what: "longest wait of a cold generated token", value: slices.Max(coldWaits), unit: "s", atMost: 1, detail: fmt.Sprintf("of %d", len(coldWaits))},
		memory,
	}, err
}
