package verifycache

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tokend/tokend/shadow"
)

// sweepInterval is how often a limiter that grows drops what it no longer needs.
const sweepInterval = time.Hour

// A Limit is the state of a rate or a quota after a request.
type Limit struct {
	Size      int64 // zero for no limit
	Remaining int64
	// Reset is the time until all of Size is there again. It is zero for a quota
	// that never resets, and for a rate of which nothing is spent.
	Reset time.Duration
	// RetryAfter goes with [RateLimited] and [QuotaSpent]. It is the time until the
	// request could be accepted, or zero if waiting does not help.
	RetryAfter time.Duration
}

// A limiter keeps the rates and quotas of tokens and owners. It is no part of
// the cache, so a flush refills nothing.
//
// One lock guards them all, which is how a request spends from each of its limits
// or from none. A token that has no limit never takes it.
type limiter struct {
	now                  func() time.Time
	ledger               Ledger
	ignoreQuotas         bool
	grants, failedGrants atomic.Uint64

	mu         sync.Mutex
	buckets    map[string]*rateBucket
	accounts   map[Account]*account
	due        []*account // those to ask the ledger about
	unreported map[*account]struct{}
	waiters    []*waiter     // in the order of their arrival
	idle       chan struct{} // closed when the goroutine that asks and sweeps ends; nil while none runs
	latest     struct {      // the period of the last quota that was charged
		Account
		end int64
	}
	swept    time.Time
	sweepDue bool
}

func newLimiter(options Options, now func() time.Time) *limiter {
	return &limiter{
		now: now, ledger: options.Ledger, ignoreQuotas: options.IgnoreQuotas, swept: now(),
		buckets: map[string]*rateBucket{}, accounts: map[Account]*account{}, unreported: map[*account]struct{}{},
	}
}

// A charge is what one request asks of the limits.
type charge struct {
	token, owner *shadow.Entry // owner may be nil
	cost         int64
	repeat       bool
	time         time.Time // when its snapshot was taken and, once it is paid, when that was
}

func (c *charge) limited() bool {
	limited := func(e *shadow.Entry) bool { return e != nil && !(e.Rate().IsZero() && e.Quota().IsZero()) }
	return limited(c.token) || limited(c.owner)
}

// A waiter is a request that waits for a grant. It is guarded by limiter.mu.
type waiter struct {
	charge
	short   [2]*account // those that could not pay
	verdict Verdict
	done    chan struct{} // closed once verdict is set
	gone    bool          // the caller has given up
}

// A meter is the limits of one token or owner. Either may be nil.
type meter struct {
	bucket  *rateBucket
	account *account
	size    int64 // of the quota
}

// meters returns those of a charge's token and owner. l.mu is held.
func (l *limiter) meters(c *charge, now time.Time) (meters [2]meter) {
	for i, e := range [2]*shadow.Entry{c.token, c.owner} {
		if e == nil {
			continue
		}
		if rate := e.Rate(); !rate.IsZero() {
			b := l.buckets[e.ID()]
			if b == nil {
				b = &rateBucket{rate: rate}
				l.buckets[strings.Clone(e.ID())] = b
				l.sweepIfDue(now)
			}
			if !c.time.Before(b.edited) { // or a request that waited for its hash would undo the edit
				b.setRate(now, rate)
			}
			meters[i].bucket = b
		}
		if quota := e.Quota(); !quota.IsZero() && !l.ignoreQuotas {
			meters[i].account, meters[i].size = l.account(e.ID(), quota, now), quota.Limit
		}
	}
	return meters
}

// leastLeft describes the limit that has the least left.
func leastLeft(meters [2]meter, now time.Time) (least Limit) {
	consider := func(limit Limit) {
		if limit.RetryAfter = 0; least.Size == 0 || limit.Remaining < least.Remaining {
			least = limit
		}
	}
	for _, m := range meters {
		if m.account != nil && m.account.answered {
			consider(m.account.limit(m.size, now))
		}
		if m.bucket != nil {
			consider(m.bucket.limit(now))
		}
	}
	return least
}

// peek describes a charge's limits, as far as they are known, and spends nothing.
func (l *limiter) peek(c *charge) Limit {
	if !c.limited() {
		return Limit{}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	now := l.now()
	return leastLeft(l.meters(c, now), now)
}

// spend pays for a charge or refuses it. If that needs a grant it waits for one
// or, unless mayWait is set, reports false.
func (l *limiter) spend(ctx context.Context, c *charge, mayWait bool) (verdict Verdict, done bool) {
	if !c.limited() {
		return Verdict{Reason: Accepted}, true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	// The clock is read under the lock, so that it does not run backwards from one request to the next.
	verdict, short := l.try(c, l.now())
	if verdict.Reason != "" || !mayWait {
		return verdict, verdict.Reason != ""
	}
	w := &waiter{charge: *c, short: short, done: make(chan struct{})}
	l.enqueue(w)

	l.mu.Unlock()
	select {
	case <-w.done:
	case <-ctx.Done():
	case <-time.After(maxWait):
	}
	l.mu.Lock()

	if w.gone = w.verdict.Reason == ""; w.gone {
		return Verdict{Reason: Unavailable, Cause: "the ledger of quotas did not answer in time"}, true
	}
	c.time = w.time
	return w.verdict, true
}

// try spends from all of a charge's limits, or from none. If it cannot tell yet,
// it returns the zero verdict and the accounts that need a grant. l.mu is held.
func (l *limiter) try(c *charge, now time.Time) (verdict Verdict, short [2]*account) {
	meters := l.meters(c, now)
	if verdict := exceeded(meters, c, now); verdict.Reason != "" {
		return verdict, short
	}
	for i, m := range meters {
		switch a := m.account; {
		case a == nil, a.canPay(c.cost):
		case l.ledger == nil:
			return Verdict{Reason: Unavailable, Cause: "a quota needs a state directory"}, short
		case a.failed && a.paused(now):
			return Verdict{Reason: Unavailable, Cause: "the ledger of quotas cannot record a grant"}, short
		default:
			short[i] = a
		}
	}
	if short != [2]*account{} {
		return Verdict{}, short
	}
	for _, m := range meters {
		if m.bucket != nil && !c.repeat {
			m.bucket.take(now)
		}
		if m.account != nil && c.cost > 0 {
			l.pay(m.account, c.cost, now)
		}
	}
	c.time = now
	return Verdict{Reason: Accepted, Limit: leastLeft(meters, now)}, short
}

// exceeded returns the refusal by a rate, or else by a quota, or else the zero
// verdict. If both the token and its owner refuse, the longer wait counts.
func exceeded(meters [2]meter, c *charge, now time.Time) (verdict Verdict) {
	causes := [2]string{"", "the limit is its owner's"}
	refuse := func(reason Reason, i int, limit Limit) {
		wait := verdict.Limit.RetryAfter // where zero is for ever
		if verdict.Reason == "" || wait != 0 && (limit.RetryAfter == 0 || limit.RetryAfter > wait) {
			verdict = Verdict{Reason: reason, Cause: causes[i], Limit: limit}
		}
	}
	for i, m := range meters {
		if m.bucket != nil && !c.repeat {
			if limit := m.bucket.limit(now); limit.Remaining == 0 {
				refuse(RateLimited, i, limit)
			}
		}
	}
	if verdict.Reason != "" {
		return verdict
	}
	for i, m := range meters {
		if a := m.account; a != nil && a.refuses(m.size, c.cost, now) {
			limit := a.limit(m.size, now)
			if limit.RetryAfter = limit.Reset; a.returnable {
				limit.RetryAfter = retrySoon
			}
			refuse(QuotaSpent, i, limit)
		}
	}
	return verdict
}

// enqueue has the ledger asked for what a waiter is short of. l.mu is held.
func (l *limiter) enqueue(w *waiter) {
	l.waiters = append(l.waiters, w)
	for _, a := range w.short {
		if a == nil {
			continue
		}
		if a.waiters++; a.waiters == 1 {
			a.firstCost, a.firstSize = w.cost, a.size
		}
		a.waitingCost += w.cost
		l.markDue(a)
	}
}

// retryWaiters serves the waiting requests in order, before a newer one can
// spend what was granted for them. l.mu is held.
func (l *limiter) retryWaiters() {
	waiters, now := l.waiters, l.now()
	l.waiters = nil
	for _, w := range waiters {
		for _, a := range w.short {
			if a != nil {
				a.waiters, a.waitingCost = 0, 0
			}
		}
	}
	for _, w := range waiters {
		if w.gone {
			continue
		}
		if w.verdict, w.short = l.try(&w.charge, now); w.verdict.Reason == "" {
			l.enqueue(w)
		} else {
			close(w.done)
		}
	}
}

// follow applies edits: a bucket takes its new rate, and the grant of a quota
// that was lowered or removed is returned. Nothing that was spent is forgotten.
func (l *limiter) follow(changes []shadow.Change) {
	for _, change := range changes {
		var rate shadow.Rate
		var quota shadow.Quota
		if change.Old == nil {
			continue
		} else if change.New != nil {
			rate, quota = change.New.Rate(), change.New.Quota()
		}
		old := change.Old.Quota()

		l.mu.Lock()
		now := l.now()
		if b := l.buckets[change.ID]; b != nil && !rate.IsZero() {
			b.setRate(now, rate)
			b.edited = now
		}
		a := l.accounts[AccountOf(change.ID, old.Period, now)]
		if a != nil && (quota.Period != old.Period || quota.Limit < old.Limit) {
			l.release(a)
		}
		l.mu.Unlock()
	}
}

// sweepIfDue is called when a bucket or an account is added. l.mu is held.
func (l *limiter) sweepIfDue(now time.Time) {
	if now.Sub(l.swept).Abs() >= sweepInterval {
		l.swept, l.sweepDue = now, true
		l.wake()
	}
}

// wake starts the goroutine that asks the ledger and sweeps, unless it is running. It
// returns a channel that is closed when that has nothing left to do. l.mu is held.
func (l *limiter) wake() <-chan struct{} {
	if l.idle == nil {
		l.idle = make(chan struct{})
		go func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			for len(l.due) > 0 || l.sweepDue {
				if l.sweepDue {
					l.sweepDue = false
					l.sweep()
				}
				l.askLedger()
			}
			close(l.idle)
			l.idle = nil
		}()
	}
	return l.idle
}

// sweep drops the buckets that are full and the accounts that hold nothing, and returns
// the grants of periods that have ended. l.mu is held, and no ask is under way.
func (l *limiter) sweep() {
	now, steps := l.now(), 0
	letRequestsIn := func() {
		if steps++; steps%1024 == 0 {
			l.mu.Unlock()
			l.mu.Lock()
		}
	}
	for id, b := range l.buckets {
		if !b.fullAt.After(now) {
			delete(l.buckets, id)
		}
		letRequestsIn()
	}
	for key, a := range l.accounts {
		ended := a.Period != shadow.Total && !now.Before(a.End())
		if a.recorded == a.Spent && !a.due && (ended || !a.unreported) {
			delete(l.accounts, key)
			delete(l.unreported, a)
		} else if ended {
			l.release(a)
		}
		letRequestsIn()
	}
}
