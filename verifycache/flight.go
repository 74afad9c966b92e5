package verifycache

import (
	"bytes"
	"context"
	"errors"
)

var errBudgetSpent = errors.New("the guess budget is spent")

// A flight is one hash that concurrent callers share.
type flight struct {
	callers int // guarded by cache.mu
	cancel  context.CancelFunc

	done  chan struct{} // closed once right and err are set
	right bool
	err   error
}

// check reports whether secret matches the claim's hash. An error means that it
// could not be checked just now.
func (v *Verifier) check(ctx context.Context, cl claim, secret []byte) (right bool, err error) {
	c := v.cache.Load()
	if c == nil {
		place, err := v.queue.join(cl)
		if err != nil {
			return false, err
		}
		return place.hash(ctx, secret)
	}
	// The budget comes first. Behind the cache, "busy" would tell a guesser at
	// the cache's speed that a secret is not the cached one.
	bucket := v.budget.bucket(cl, secret)
	if bucket.spent() {
		return false, errBudgetSpent
	}
	a := attempt{tag: c.tag(cl.id, secret), hash: cl.hash, decoy: cl.decoy}
	if right, known := c.lookup(cl.slot, a); known {
		v.hits.Inc()
		return right, nil
	}
	v.misses.Add(1)
	return v.share(ctx, c, cl, a, secret, bucket)
}

// share joins the flight for an attempt, or starts it, and waits for its result.
func (v *Verifier) share(ctx context.Context, c *cache, cl claim, a attempt, secret []byte, bucket bucket) (bool, error) {
	c.mu.Lock()
	f := c.flights[a]
	if f == nil {
		// A flight records its result before it leaves the table, so one that has
		// landed since the caller's lookup is found now.
		if right, known := c.lookup(cl.slot, a); known {
			c.mu.Unlock()
			return right, nil
		}
		var err error
		if f, err = v.takeOff(ctx, c, cl, a, secret, bucket); err != nil {
			c.mu.Unlock()
			return false, err
		}
	}
	f.callers++
	c.mu.Unlock()

	select {
	case <-f.done:
		return f.right, f.err
	case <-ctx.Done():
		c.leave(a, f)
		return false, ctx.Err()
	}
}

// takeOff starts a flight, which belongs to no one caller. c.mu is held.
func (v *Verifier) takeOff(caller context.Context, c *cache, cl claim, a attempt, secret []byte, bucket bucket) (*flight, error) {
	if !bucket.spend() {
		return nil, errBudgetSpent
	}
	if err := caller.Err(); err != nil {
		return nil, err
	}
	place, err := v.queue.join(cl)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	f := &flight{cancel: cancel, done: make(chan struct{})}
	c.flights[a] = f
	own := bytes.Clone(secret) // the caller may leave and reuse its buffer
	go func() {
		defer cancel()
		f.right, f.err = place.hash(ctx, own)
		clear(own)
		if f.right {
			bucket.refund()
		}
		if f.err == nil {
			v.remember(c, cl.slot, a, f.right)
		}
		c.mu.Lock()
		c.retire(a, f)
		c.mu.Unlock()
		close(f.done)
	}()
	return f, nil
}

func (v *Verifier) remember(c *cache, s slot, a attempt, right bool) {
	if !right {
		c.wrongPlace(a).Store(&a)
		return
	}
	inserted, evicted := c.right.tryInsert(&record{slot: s, hash: a.hash, tag: a.tag})
	if !inserted {
		v.contended.Add(1)
	}
	if evicted {
		v.evictions.Add(1)
	}
}

// leave drops a flight that its last caller has given up on. It is retired at
// once, so that nobody joins it only to be told of another's cancellation.
func (c *cache) leave(a attempt, f *flight) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f.callers--; f.callers == 0 {
		f.cancel()
		c.retire(a, f)
	}
}

// retire takes f out of the table, unless a successor has its place. c.mu is held.
func (c *cache) retire(a attempt, f *flight) {
	if c.flights[a] == f {
		delete(c.flights, a)
	}
}
