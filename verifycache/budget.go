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
)

// A budget limits how often each id may miss the cache with a short secret. Ids
// share a fixed number of buckets by a keyed hash, so unknown ids cost no memory
// and behave like known ones.
type budget struct {
	now   func() time.Time
	start time.Time
	price time.Duration // the time in which a bucket regains one guess
	// Each bucket is the moment, counted from start, at which it will be full again.
	fullAt [budgetBuckets]atomic.Int64
}

// newBudget returns nil, which limits nothing, for a negative rate.
func newBudget(perSecond int, now func() time.Time) *budget {
	if perSecond < 0 {
		return nil
	}
	return &budget{now: now, start: now(), price: max(time.Second/time.Duration(perSecond), 1)}
}

// A bucket is one id's share of a budget. The zero bucket never runs out.
type bucket struct {
	budget *budget
	fullAt *atomic.Int64
}

func (b *budget) bucket(c claim, secret []byte) bucket {
	if b == nil || len(secret) >= longSecret { // as every generated token is
		return bucket{}
	}
	return bucket{b, &b.fullAt[c.idHash%budgetBuckets]}
}

// after returns a bucket's state after one more guess, and whether it can afford
// that. The clock is read after the state, or another caller's later guess would
// look like a debt.
func (b *budget) after(fullAt int64) (next int64, ok bool) {
	elapsed, price := int64(b.now().Sub(b.start)), int64(b.price)
	next = max(fullAt, elapsed) + price
	return next, next-elapsed <= budgetBurst*price
}

func (b bucket) spent() bool {
	if b.budget == nil {
		return false
	}
	_, ok := b.budget.after(b.fullAt.Load())
	return !ok
}

// spend charges for one miss, and reports whether the bucket could afford it.
// If not, it goes into debt: many callers can pass spent on the strength of one
// last guess, and each of them has had the cache's answer.
func (b bucket) spend() bool {
	for b.budget != nil {
		fullAt := b.fullAt.Load()
		if next, ok := b.budget.after(fullAt); b.fullAt.CompareAndSwap(fullAt, next) {
			return ok
		}
	}
	return true
}

func (b bucket) refund() {
	if b.budget != nil {
		b.fullAt.Add(-int64(b.budget.price))
	}
}
