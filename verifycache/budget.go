package verifycache

import (
	"sync/atomic"
	"time"
)

const (
	budgetBuckets = 1 << 16 // more than a flood can drain
	budgetBurst   = 100
	// longSecret is the length from which guessing is hopeless at any speed.
	longSecret = 32
	// unpaidPause is the least time between two misses that spend nothing.
	unpaidPause = time.Second
)

// A budget limits how often each id may miss the cache with a short secret. Ids
// share a fixed number of buckets by a keyed hash, so unknown ids cost no memory
// and behave like known ones.
type budget struct {
	now      func() time.Time
	start    time.Time
	interval time.Duration // the time in which a bucket regains one guess
	buckets  [budgetBuckets]guessState
}

// guessState holds moments, in nanoseconds from the budget's start.
type guessState struct {
	fullAt      atomic.Int64 // when the bucket will be full again
	unpaidUntil atomic.Int64 // the end of the pause after a miss that spent nothing
}

// newBudget returns nil, which limits nothing, for a negative rate.
func newBudget(perSecond int, now func() time.Time) *budget {
	if perSecond < 0 {
		return nil
	}
	return &budget{now: now, start: now(), interval: max(time.Second/time.Duration(perSecond), 1)}
}

// A guessBucket is one id's share of a budget. The zero bucket never runs out.
type guessBucket struct {
	budget *budget
	*guessState
}

func (b *budget) bucket(c *claim) guessBucket {
	if b == nil || len(c.secret) >= longSecret { // as every generated token is
		return guessBucket{}
	}
	return guessBucket{b, &b.buckets[c.idHash%budgetBuckets]}
}

func (b *budget) elapsed() int64 { return int64(b.now().Sub(b.start)) }

// after returns a bucket's state after one more guess, and whether it can afford
// that. The clock is read after the state, or another caller's later guess would
// look like a debt.
func (b *budget) after(fullAt int64) (next int64, ok bool) {
	elapsed, interval := b.elapsed(), int64(b.interval)
	next = max(fullAt, elapsed) + interval
	return next, next-elapsed <= budgetBurst*interval
}

// spent reports whether the bucket has no guess left.
func (b guessBucket) spent() bool {
	if b.budget == nil {
		return false
	}
	_, ok := b.budget.after(b.fullAt.Load())
	return !ok
}

// spend charges for one miss, and reports whether the bucket could afford it. If not, it
// goes into debt: many callers can find one last guess left at the same time, and each
// of them has had the cache's answer.
func (b guessBucket) spend() bool {
	for b.budget != nil {
		fullAt := b.fullAt.Load()
		if next, ok := b.budget.after(fullAt); b.fullAt.CompareAndSwap(fullAt, next) {
			return ok
		}
	}
	return true
}

// allowsUnpaidMiss reports whether [Batch.TryCheck] may look in the cache.
//
// A miss there spends nothing, yet tells a guesser that a secret is wrong. Without
// a limit, thousands of guesses could be tried before the first was charged. So
// it needs a full bucket, and no other such miss in the last second.
func (b guessBucket) allowsUnpaidMiss() bool {
	return b.budget == nil || max(b.fullAt.Load(), b.unpaidUntil.Load()) <= b.budget.elapsed()
}

func (b guessBucket) noteUnpaidMiss() {
	if b.budget != nil {
		b.unpaidUntil.Store(b.budget.elapsed() + int64(unpaidPause))
	}
}

func (b guessBucket) refund() {
	if b.budget != nil {
		b.fullAt.Add(-int64(b.budget.interval))
	}
}
