package manage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
)

// errAllFailed ends a write in which no call has anything to store.
var errAllFailed = errors.New("every change has failed")

// A call is a change that waits to be committed.
type call struct {
	ctx     context.Context
	options EditOptions
	change  change

	done   chan struct{} // closed once result and err are final
	result Result
	err    error
}

// commit queues a change and waits for the write that takes it. Once a write
// has taken it, commit waits for the outcome even if ctx ends, so that the
// caller always learns whether the change is stored.
func (m *Manager) commit(ctx context.Context, o EditOptions, change change) (Result, error) {
	c := &call{ctx: ctx, options: o, change: change, done: make(chan struct{})}
	if m.queue.add(c) {
		go m.writeAll()
	}
	select {
	case <-c.done:
	case <-ctx.Done():
		if m.queue.remove(c) {
			return Result{}, ctx.Err()
		}
		<-c.done
	}
	return c.result, c.err
}

func (m *Manager) writeAll() {
	for batch := m.queue.take(); batch != nil; batch = m.queue.take() {
		// The next write may start once this one is stored, so that a revocation
		// never queues behind an edit that waits for a host which is down.
		start, callers := time.Now(), make(chan int, 1)
		go m.write(batch, sync.OnceFunc(func() { callers <- len(batch) + m.queue.len() }))
		active := <-callers
		m.queue.gather(active, min(time.Since(start)/2, maxGatherTime))
	}
}

// write commits a batch in one edit, and gives each call its own outcome.
func (m *Manager) write(batch []*call, stored func()) {
	ctx, cancel := whileAnyWaits(batch)
	defer cancel()
	options := EditOptions{
		Create:  batch[0].options.Create,
		AddOnly: !slices.ContainsFunc(batch, func(c *call) bool { return !c.options.AddOnly }),
		Stored:  stored,
	}
	err := m.backend.Edit(ctx, options, func(d *shadow.Draft) error {
		outcome := errAllFailed
		for _, c := range batch {
			if c.result, c.err = (Result{}), c.ctx.Err(); c.err == nil {
				c.result, c.err = c.change.apply(d)
			}
			// A missing id may be a revocation that is run again, which must wait for a fleet's hosts.
			if c.err == nil || errors.Is(c.err, shadow.ErrNoSuchID) && !options.Create {
				outcome = nil
			}
		}
		return outcome
	})
	stored()
	for _, c := range batch {
		c.finish(err, len(batch) == 1)
		close(c.done)
	}
}

// finish joins the outcome of the call's change with that of the write.
func (c *call) finish(writeErr error, alone bool) {
	unconfirmed, isUnconfirmed := errors.AsType[*UnconfirmedError](writeErr)
	if isUnconfirmed {
		// An id that is as asked already may have been revoked by a run that was not confirmed.
		onlyAdded := alone && unconfirmed.AddOnly && len(c.result.Unchanged) == 0
		writeErr = &UnconfirmedError{Hosts: unconfirmed.Hosts, AddOnly: c.options.AddOnly || onlyAdded}
	}
	switch stored := writeErr == nil || isUnconfirmed || errors.Is(writeErr, lockfile.ErrNotSynced); {
	case errors.Is(writeErr, errAllFailed):
	case !stored && errors.Is(writeErr, context.Canceled) && c.ctx.Err() != nil:
		c.result, c.err = Result{}, c.ctx.Err()
	case !stored:
		c.result, c.err = Result{}, writeErr
	case c.err == nil:
		c.result.Stored, c.err = true, writeErr
	case isUnconfirmed && errors.Is(c.err, shadow.ErrNoSuchID):
		c.err = fmt.Errorf("%w; if it was just deleted, %w", c.err, writeErr)
	}
}

// whileAnyWaits returns a context that ends once those of all the calls have.
func whileAnyWaits(batch []*call) (context.Context, context.CancelFunc) {
	if len(batch) == 1 {
		return context.WithCancel(batch[0].ctx)
	}
	ctx, cancel := context.WithCancel(context.Background())
	var ended atomic.Int64
	stops := make([]func() bool, len(batch))
	for i, c := range batch {
		stops[i] = context.AfterFunc(c.ctx, func() {
			if ended.Add(1) == int64(len(batch)) {
				cancel()
			}
		})
	}
	return ctx, func() {
		for _, stop := range stops {
			stop()
		}
		cancel()
	}
}
