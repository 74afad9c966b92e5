package verifycache

import (
	"context"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/tokend/tokend/shadow"
)

const (
	// A verifier holds at most one part in maxHeldShare of a quota, or one request's cost.
	maxHeldShare = 20
	// askPause is how long an account is left alone after the ledger has failed,
	// or has had too little while others may return some.
	askPause = time.Second
	// retrySoon is the RetryAfter of a quota of which others may return some.
	retrySoon = 2 * askPause
	// maxAsks bounds one call of the ledger.
	maxAsks = 4096
)

// An account is what the verifier knows of an [Account]. It is guarded by limiter.mu.
type account struct {
	Holding
	end      int64 // of the period, in Unix time
	granted  int64 // Spent, plus what may still be spent
	recorded int64 // the most that the ledger may have on record for this holder
	size     int64 // of the quota; what is held was granted under this size or a smaller one

	// From the ledger's latest answer.
	answered   bool
	others     int64
	returnable bool
	dry        bool // it had nothing to spare, so nothing is asked for ahead of need
	failed     bool
	pauseEnds  time.Time

	// Of the requests that wait for a grant.
	waiters              int
	waitingCost          int64 // of them all
	firstCost, firstSize int64 // the first one's cost, and the quota's size in its snapshot

	released   bool // since the latest ask, whose grant is then not wanted
	recalled   bool // the ledger is to be told what is held, even if it is right about that
	due        bool // it is in limiter.due
	unreported bool // it is in limiter.unreported
}

func (a *account) held() int64 { return a.granted - a.Spent }

func (a *account) remaining(size int64) int64 { return max(size-a.others-a.Spent, 0) }

// limit describes the account under a quota of that size.
func (a *account) limit(size int64, now time.Time) Limit {
	limit := Limit{Size: size, Remaining: a.remaining(size)}
	if a.Period != shadow.Total {
		limit.Reset = time.Duration(a.end-now.Unix())*time.Second - time.Duration(now.Nanosecond())
	}
	return limit
}

// canPay reports whether a request may spend cost now. It must not overtake one that waits.
func (a *account) canPay(cost int64) bool {
	return a.answered && (cost == 0 || a.waiters == 0 && cost <= a.held())
}

// refuses reports whether it is known that less than cost is left.
func (a *account) refuses(size, cost int64, now time.Time) bool {
	current := !a.returnable || a.paused(now) && !a.failed
	return a.answered && current && cost > a.remaining(size)
}

func (a *account) paused(now time.Time) bool { return now.Before(a.pauseEnds) }

// target returns how much to hold. That is never more than has been spent or is
// waited for, so grants start at what one request needs, and grow by doubling.
func (a *account) target(size int64) int64 {
	return min(max(a.Spent, a.waitingCost), size/maxHeldShare)
}

// runsLow reports whether to ask for more before any request has to wait.
func (a *account) runsLow(now time.Time) bool {
	return 4*a.held() < a.target(a.size) && !a.dry && !a.paused(now)
}

// ask returns what to ask of the ledger, or false for nothing.
func (a *account) ask(now time.Time) (Ask, bool) {
	ask := Ask{Holding: a.Holding, Size: a.size, Keep: a.granted}
	if a.waiters > 0 {
		ask.Size, ask.Need = a.firstSize, max(a.firstCost-a.held(), 0)
	} else if !a.runsLow(now) {
		return ask, a.recalled || a.recorded > a.granted
	}
	ask.Want = max(a.target(ask.Size)-a.held(), ask.Need)
	return ask, true
}

// record takes in the ledger's answer to ask.
func (a *account) record(ask Ask, grant Grant, now time.Time) {
	short := grant.Amount < ask.Need
	// A ledger that has enough and does not grant it would be asked again without end.
	a.failed = grant.Failed || short && ask.Amount(grant.Others, 1) > 0
	if a.pauseEnds = (time.Time{}); a.failed || short && grant.Returnable {
		a.pauseEnds = now.Add(askPause)
	}
	if a.failed {
		return
	}
	a.answered, a.others, a.returnable = true, grant.Others, grant.Returnable
	a.recorded = ask.Keep + grant.Amount
	if !a.released && ask.Want > 0 {
		a.granted, a.size, a.dry = a.recorded, ask.Size, grant.Amount == 0
	}
}

// account returns the account that quota is charged to at now. l.mu is held.
func (l *limiter) account(id string, quota shadow.Quota, now time.Time) *account {
	// The calendar is slow, so it is not asked while the period of the request before still holds.
	p, at := &l.latest, now.Unix()
	if p.Period != quota.Period || at < p.Start || at >= p.end {
		p.Account = AccountOf("", quota.Period, now)
		p.end = p.End().Unix()
	}
	a := l.holding(Account{id, p.Period, p.Start}, now)
	if quota.Limit < a.size {
		l.release(a)
	}
	a.size = quota.Limit
	return a
}

// holding returns the verifier's part in an account, which may be a new one. l.mu is held.
func (l *limiter) holding(key Account, now time.Time) *account {
	a := l.accounts[key]
	if a == nil {
		key.ID = strings.Clone(key.ID) // or it would keep the snapshot's text in memory
		a = &account{Holding: Holding{Account: key, Holder: rand.Int64()}, end: key.End().Unix()}
		l.accounts[key] = a
		l.sweepIfDue(now)
	}
	return a
}

// pay spends cost of what an account holds. l.mu is held.
func (l *limiter) pay(a *account, cost int64, now time.Time) {
	if a.Spent += cost; !a.unreported {
		a.unreported, l.unreported[a] = true, struct{}{}
	}
	if a.runsLow(now) {
		l.markDue(a)
	}
}

// release stops spending what an account holds, and has it returned. l.mu is held.
func (l *limiter) release(a *account) {
	a.granted, a.released, a.dry = a.Spent, true, true
	if a.recorded > a.granted {
		l.markDue(a)
	}
}

// markDue has the ledger asked about an account soon. l.mu is held.
func (l *limiter) markDue(a *account) {
	if !a.due {
		a.due, l.due = true, append(l.due, a)
		l.wake()
	}
}

// askLedger asks about the accounts that are due, and then tries the waiting
// requests again. l.mu is held, but not while the ledger works.
func (l *limiter) askLedger() {
	var accounts []*account
	var asks []Ask
	due := l.due[:min(len(l.due), maxAsks)]
	l.due = l.due[len(due):]
	now := l.now()
	for _, a := range due {
		a.due = false
		if ask, ok := a.ask(now); ok {
			a.recorded, a.released, a.recalled = max(a.recorded, ask.Keep+ask.Want), false, false
			accounts, asks = append(accounts, a), append(asks, ask)
		}
	}
	if len(asks) == 0 {
		return
	}

	l.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), maxWait)
	grants, err := l.ledger.Grant(ctx, asks)
	cancel()
	l.mu.Lock()

	now = l.now()
	for i, a := range accounts {
		grant := Grant{Failed: true}
		if err == nil && len(grants) == len(asks) {
			grant = grants[i]
		}
		if a.record(asks[i], grant, now); a.failed {
			l.failedGrants.Add(1)
		} else if grant.Amount > 0 {
			l.grants.Add(1)
		}
	}
	l.retryWaiters()
}
