package verifycache

import (
	"context"
	"time"

	"github.com/tokend/tokend/shadow"
)

// A Ledger is the durable record of what has been granted of each quota.
//
// A verifier spends in memory, and only what its ledger has already recorded as
// granted to it. So neither a crash nor other verifiers that share the ledger
// can take the total over the quota.
type Ledger interface {
	// Grant answers each ask, in order, once the answer is recorded for good. A
	// verifier makes one call at a time, with each account in it once.
	//
	// An error says that the outcome of all the asks is unknown. They may still be
	// recorded afterwards, but not after a later ask of the same holder.
	Grant(ctx context.Context, asks []Ask) ([]Grant, error)
}

// An Account is one period of the quota of one token or owner. It does not
// depend on the quota's size, and outlives the entry.
type Account struct {
	ID     string
	Period shadow.Period
	Start  int64 // of the period, in Unix time
}

// AccountOf returns the account that a request at now is charged to.
func AccountOf(id string, period shadow.Period, now time.Time) Account {
	start, _ := period.Bounds(now)
	return Account{id, period, start.Unix()}
}

// End returns when the account's period ends, or the zero time for never.
func (a Account) End() time.Time {
	_, end := a.Period.Bounds(time.Unix(a.Start, 0))
	return end
}

// A Holding is one verifier's part in an account.
type Holding struct {
	Account
	// Holder is a random number that stands for the verifier. Another holder from the same
	// host means that the earlier one has gone, and that all it was granted counts as spent.
	Holder int64
	// Spent is what the holder has spent in all.
	Spent int64
}

// An Ask sets what is recorded as granted to a holder, to Keep plus the amount
// of the answer. So an ask repairs an earlier one whose outcome was unknown.
type Ask struct {
	Holding
	// Size is the size of the quota.
	Size int64
	// Keep is what the holder has spent or may still spend of its earlier grants.
	// Whatever is recorded beyond it is returned.
	Keep int64
	// Need is the least amount that lets a waiting request through, and Want the
	// most that the holder may be given. Both are zero if it only returns a grant.
	Need, Want int64
}

// Amount returns how much a ledger grants, if it has recorded others as granted
// to all other holders, and so many hosts draw on it. A host gets only a share
// of what is left, so that little is stranded where no request needs it.
func (a Ask) Amount(others int64, hosts int) int64 {
	left := a.Size - others - a.Keep
	if left < a.Need {
		return 0
	}
	return max(a.Need, min(a.Want, left/int64(2*hosts)))
}

// A Grant answers an [Ask].
type Grant struct {
	// Amount is what the holder may spend beyond Keep. It comes from [Ask.Amount].
	Amount int64
	// Others is the part of the ask's Size that the holder cannot have: what was granted
	// to all other holders, past and present, plus any cut in size that it has yet to see.
	Others int64
	// Returnable says that Others may fall, as it does when another holder returns a grant. A
	// request that finds nothing left is then told to try again soon, and the ledger is asked again.
	Returnable bool
	// Failed says that the outcome of this one ask is unknown.
	Failed bool
}

// ReturnGrant stops spending what the verifier holds of an account, and gives
// it back to the ledger in the background. It is for when another host needs it.
func (v *Verifier) ReturnGrant(account Account) {
	l := v.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	// The ledger is told even if nothing is held, since the other host waits to learn that.
	a := l.holding(account, l.now())
	a.recalled = true
	l.release(a)
	l.markDue(a)
}

// ReturnGrants gives back all that the verifier holds, and waits until the
// ledger has answered or ctx ends. Call it after the last request.
func (v *Verifier) ReturnGrants(ctx context.Context) {
	l := v.limiter
	l.mu.Lock()
	for _, a := range l.accounts {
		l.release(a)
	}
	idle := l.wake()
	l.mu.Unlock()
	select {
	case <-idle:
	case <-ctx.Done():
	}
}

// TakeSpending returns the holdings whose Spent has risen since the last call. It is for
// reports: a ledger alone knows what was granted, but not how much of that was used.
func (v *Verifier) TakeSpending() []Holding {
	l := v.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	holdings := make([]Holding, 0, len(l.unreported))
	for a := range l.unreported {
		holdings, a.unreported = append(holdings, a.Holding), false
	}
	clear(l.unreported)
	return holdings
}
