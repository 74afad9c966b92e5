package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/tokend/tokend/shadow/secret"
)

// floods are the kinds of wrong secret. The last costs no hash and gets a prompt
// 401, so it weighs what 200 more valid callers would.
var floods = []struct {
	name    string
	atLeast float64
	guess   func(n string) account
}{
	{"each guess at another id", 0.7, func(n string) account { return account{"user-" + n, "guess-" + n} }},
	{"all guesses at one id", 0.7, func(n string) account { return account{chosenID, "guess-" + n} }},
	{"made-up generated tokens", 0, func(string) account { return account{secret: string(secret.Generate())} }},
}

const chosenID = "legacy"

// addChosenSecret makes guesses cost a hash, which in a store of generated tokens alone they do not.
func (d *daemon) addChosenSecret() error {
	_, err := d.Run("a chosen secret", "create", chosenID, "--secret-stdin")
	return err
}

// A target is a daemon with warm tokens, measured quiet and under each flood.
type target struct {
	*daemon
	quiet     *contender
	flooded   []*contender
	cold      []account
	coldWaits series   // in seconds
	guesses   int      // so far
	sent      []series // guesses a second, for each flood
}

func (b *bench) guessing(ctx context.Context) ([]row, error) {
	ours, err := b.newTarget(ctx)
	if err != nil {
		return nil, err
	}
	if err := b.compare(ctx, append([]*contender{ours.quiet}, ours.flooded...)...); err != nil {
		return nil, err
	}
	var rows []row
	for i, flood := range floods {
		against := ours.flooded[i].against(ours.quiet, flood.name+", against no flood", flood.atLeast)
		against.detail += fmt.Sprintf(", under %.0f guesses/s", ours.sent[i].median())
		rows = append(rows, against)
	}
	status, err := ours.status(ctx)
	if err != nil {
		return nil, err
	}
	if int(status.Hashes) <= len(ours.accounts) {
		return nil, errors.New("the guesses cost no hash, so they were no load")
	}
	memory, err := peakMemory(ours.process, "peak memory", 200)
	return append(rows, row{
		what: "longest wait of a cold generated token", value: slices.Max(ours.coldWaits), unit: "s", atMost: 1,
		detail: fmt.Sprintf("of %d", len(ours.coldWaits)),
	}, memory), err
}

func (b *bench) newTarget(ctx context.Context) (*target, error) {
	// Each flooded round, and the one that warms up, needs a token that is still cold.
	const warmTokens = 8
	d, err := b.startDaemon(ctx, warmTokens+len(floods)*(b.rounds+1), defaultArgon2id)
	if err != nil {
		return nil, err
	}
	warm := d.accounts[:warmTokens]
	valid := httpLoad(d.Socket, authPath, 32, warm...)
	t := &target{daemon: d, quiet: &contender{load: valid}, cold: d.accounts[warmTokens:], sent: make([]series, len(floods))}
	for i := range floods {
		t.flooded = append(t.flooded, &contender{load: valid, around: func(measurement func() error) error {
			return t.flood(ctx, i, b.span/10, measurement)
		}})
	}
	return t, errors.Join(d.addChosenSecret(), d.warm(ctx, warm))
}

// flood runs one kind of flood, and once the hash queue has had time to fill,
// the measurement and then the first request of a cold token.
func (t *target) flood(ctx context.Context, kind int, fill time.Duration, measurement func() error) error {
	guessers := load{socket: t.Socket, connections: 200, check: httpStatus("401", "429"), request: func(buf []byte, _ int) []byte {
		t.guesses++
		return httpRequest(buf, authPath, floods[kind].guess(strconv.Itoa(t.guesses)))
	}}
	began, before := time.Now(), t.guesses
	var lasted time.Duration
	_, err := guessers.during(ctx, func() error {
		defer func() { lasted = time.Since(began) }()
		time.Sleep(fill)
		if err := measurement(); err != nil {
			return err
		}
		wait, err := httpLoad(t.Socket, authPath, 1, t.cold[0]).once()
		t.cold, t.coldWaits = t.cold[1:], append(t.coldWaits, wait.Seconds())
		return err
	})
	t.sent[kind] = append(t.sent[kind], float64(t.guesses-before)/lasted.Seconds())
	return err
}
