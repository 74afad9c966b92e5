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
	ctx    context.Context
	action action
	change change

	done   chan struct{} // closed once result and err are final
	result Result
	err    error
}

// commit queues a change and waits for the write that takes it. Once a write
// has taken it, commit waits for the outcome even if ctx ends, so that the
// caller always learns whether the change is stored.
func (m *Manager) commit(ctx context.Context, a action, change change) (Result, error) {
	c := &call{ctx: ctx, action: a, change: change, done: make(chan struct{})}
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
		Create:  batch[0].action.create,
		AddOnly: !slices.ContainsFunc(batch, func(c *call) bool { return !c.action.addOnly }),
		Recover: batch[0].action.recover,
		Stored:  stored,
		Record:  new(Record),
	}
	err := m.backend.Edit(ctx, options, func(d *shadow.Draft) error {
		attempt := m.startAttempt(ctx, options.Record)
		outcome := errAllFailed
		for _, c := range batch {
			if c.result, c.err = (Result{}), c.ctx.Err(); c.err == nil {
				c.result, c.err = attempt.apply(d, c.action, c.change)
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
		if c.finish(err, len(batch) == 1); len(c.result.Changed) > 0 {
			c.result.Warning = options.Record.Warning
		}
		close(c.done)
	}
}

// finish joins the outcome of the call's change with that of the write.
func (c *call) finish(writeErr error, alone bool) {
	unconfirmed, isUnconfirmed := errors.AsType[*UnconfirmedError](writeErr)
	if isUnconfirmed {
		// An id that is as asked already may have been revoked by a run that was not confirmed.
		onlyAdded := alone && unconfirmed.AddOnly && len(c.result.Unchanged) == 0
		writeErr = &UnconfirmedError{Hosts: unconfirmed.Hosts, AddOnly: c.action.addOnly || onlyAdded}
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

// maxGatherTime is the longest that a write is put off so that more calls can share it.
const maxGatherTime = 5 * time.Millisecond

// A queue holds the calls that came while a write was under way.
type queue struct {
	mu      sync.Mutex
	waiting []*call
	writing bool // a goroutine runs writeAll

	wanted   int           // if not zero, the length that gather waits for
	gathered chan struct{} // closed when that is reached
}

// add reports whether the caller must start the writing goroutine.
func (q *queue) add(c *call) (start bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting = append(q.waiting, c)
	if len(q.waiting) == q.wanted {
		close(q.gathered)
		q.wanted = 0
	}
	start, q.writing = !q.writing, true
	return start
}

// remove reports false if a write has taken the call already.
func (q *queue) remove(c *call) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.Index(q.waiting, c)
	if i >= 0 {
		q.waiting = slices.Delete(q.waiting, i, i+1)
	}
	return i >= 0
}

// take returns the oldest call and all others that can share its write, in order.
// After it has returned nil, the writing goroutine must end.
func (q *queue) take() (batch []*call) {
	q.mu.Lock()
	defer q.mu.Unlock()
	var rest []*call
	for _, c := range q.waiting {
		a, first := c.action, q.waiting[0].action
		if c == q.waiting[0] || a.create == first.create && !a.alone && !first.alone {
			batch = append(batch, c)
		} else {
			rest = append(rest, c)
		}
	}
	q.waiting, q.writing = rest, batch != nil
	return batch
}

func (q *queue) len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.waiting)
}

// gather waits until n calls are queued, or for timeout. Busy callers come back
// just after their write, and would otherwise share only every other one.
func (q *queue) gather(n int, timeout time.Duration) {
	gathered := make(chan struct{})
	q.mu.Lock()
	q.wanted, q.gathered = n, gathered
	enough := len(q.waiting) >= n
	q.mu.Unlock()
	if !enough {
		select {
		case <-gathered:
		case <-time.After(timeout):
		}
	}
}
