package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// restart counts what it costs to ask for every token once, 500 at a
// time, after a SIGHUP, a warm restart and a cold one.
func (b *bench) restart(ctx context.Context) ([]row, error) {
	tokens := 1000
	if b.rounds == 1 {
		tokens = 50 // each costs two hashes to set up
	}
	d, err := b.startDaemon(ctx, tokens, defaultArgon2id)
	if err != nil {
		return nil, err
	}
	if err := d.process.Stop(); err != nil {
		return nil, err
	}
	supervisor, err := rig.NewSupervisor(d.Socket)
	if err != nil {
		return nil, err
	}
	b.cleanups = append(b.cleanups, supervisor.Close)
	start := func(flags ...string) (err error) {
		if d.process, err = supervisor.Start(d.Command(append([]string{"serve"}, flags...)...)); err == nil {
			b.stopLater(d.process)
		}
		return err
	}
	restart := func(flags ...string) error {
		if err := supervisor.Stop(d.process); err != nil {
			return err
		}
		return start(flags...)
	}
	if err := start(); err != nil {
		return nil, err
	}
	if err := d.warm(ctx, d.accounts); err != nil {
		return nil, err
	}

	var rows []row
	for _, event := range []struct {
		name  string
		cause func() error
		cold  bool
	}{
		{name: "SIGHUP", cause: func() error { return d.hangUp(ctx) }},
		{name: "a restart", cause: func() error { return restart() }},
		{name: "a restart with --no-warm-restart", cause: func() error { return restart("--no-warm-restart") }, cold: true},
	} {
		if err := event.cause(); err != nil {
			return nil, err
		}
		hashes, busy, err := d.askAll(ctx)
		if err != nil {
			return nil, err
		}
		if (hashes+busy > 0) != event.cold {
			return nil, fmt.Errorf("after %s: %d hashes and %d 429s", event.name, hashes, busy)
		}
		detail := fmt.Sprintf("%d tokens", tokens)
		rows = append(rows,
			row{what: "hashes after " + event.name, value: float64(hashes), detail: detail},
			row{what: "429s after " + event.name, value: float64(busy), detail: detail})
	}
	return rows, nil
}

// hangUp sends SIGHUP, and waits until the daemon has logged its reload.
func (d *daemon) hangUp(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err := d.process.Signal(syscall.SIGHUP); err != nil {
		return err
	}
	for !strings.Contains(d.process.Log(), "msg=reloaded") && ctx.Err() == nil {
		time.Sleep(10 * time.Millisecond)
	}
	return ctx.Err()
}

// askAll verifies each account once. Any answer but "accepted" or "busy" is an error.
func (d *daemon) askAll(ctx context.Context) (hashes, busy uint64, err error) {
	before, err := d.status(ctx)
	if err != nil {
		return 0, 0, err
	}
	c := client.New(d.Socket)
	defer c.Close()
	var refused atomic.Uint64
	var group errgroup.Group
	group.SetLimit(500)
	for _, a := range d.accounts {
		group.Go(func() error {
			_, err := c.Verify(ctx, a.id, a.secret)
			if errors.Is(err, client.ErrBusy) {
				refused.Add(1)
				return nil
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return 0, 0, err
	}
	after, err := d.status(ctx)
	return after.Hashes - before.Hashes, refused.Load(), err
}
