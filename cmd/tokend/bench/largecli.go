package main

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokend/tokend/shadow"
)

// largeCLI times whole commands while a daemon serves the store.
func (b *bench) largeCLI(ctx context.Context) ([]row, error) {
	const tokens, parallel = 100_000, 32
	d, err := b.startDaemon(ctx, tokens, shadow.NewSHA256Credential)
	if err != nil {
		return nil, err
	}
	var next atomic.Int64
	run := func(verb string) error {
		_, err := d.Run("", verb, d.accounts[next.Add(997)%tokens].id)
		return err
	}
	timed := func(verb string) measure {
		return func() (float64, error) {
			began := time.Now()
			err := run(verb)
			took := milliseconds(time.Since(began))
			if err == nil {
				err = httpLoad(d.Socket, authPath, 1, d.accounts[0]).settle() // or its reload would slow the next command
			}
			return took, err
		}
	}
	times, err := b.interleave(timed("delete"), timed("show"))
	if err != nil {
		return nil, err
	}
	rows := []row{
		{what: "delete", value: times[0].median(), unit: "ms"},
		{what: "show", value: times[1].median(), unit: "ms"},
	}

	var (
		deletes sync.WaitGroup
		done    atomic.Int64
	)
	began := time.Now()
	for range parallel {
		deletes.Go(func() {
			if run("delete") == nil {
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
