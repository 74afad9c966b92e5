package verifycache

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

// A memoryLedger serves any number of hosts.
type memoryLedger struct {
	hosts int
	// around, if set, runs in place of each call, and is given the work of that call.
	around atomic.Pointer[func(record func()) error]

	mu      sync.Mutex
	granted map[Account]map[int64]int64 // by holder
	asks    []Ask
}

func (l *memoryLedger) Grant(_ context.Context, asks []Ask) (grants []Grant, err error) {
	record := func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		for _, ask := range asks {
			if l.granted[ask.Account] == nil {
				l.granted[ask.Account] = make(map[int64]int64)
			}
			holders := l.granted[ask.Account]
			delete(holders, ask.Holder)
			others := sum(holders)
			amount := ask.Amount(others, l.hosts)
			holders[ask.Holder], l.asks = ask.Keep+amount, append(l.asks, ask)
			grants = append(grants, Grant{Amount: amount, Others: others, Returnable: l.hosts > 1})
		}
	}
	if around := l.around.Load(); around != nil {
		err = (*around)(record)
	} else {
		record()
	}
	return grants, err
}

func sum(holders map[int64]int64) (total int64) {
	for _, amount := range holders {
		total += amount
	}
	return total
}

// A quotaRig has the token "ci" of the owner "acme", and a clock in the middle of a month.
type quotaRig struct {
	*rig
	ledger *memoryLedger
	token  string
}

func newQuotaRig(t testing.TB) *quotaRig {
	ledger := &memoryLedger{hosts: 1, granted: make(map[Account]map[int64]int64)}
	r := &quotaRig{rig: newRig(t, Options{Ledger: ledger}), ledger: ledger}
	r.move(time.Date(2031, 3, 15, 12, 0, 0, 0, time.UTC).Sub(r.clock.now()))
	r.token = r.createOwned("ci", "acme")
	return r
}

func (r *quotaRig) setQuota(id string, size int64, period shadow.Period) {
	r.t.Helper()
	r.change(id, func(t *shadow.Token) { t.Quota = shadow.Quota{Limit: size, Period: period} })
	r.store.Reload()
}

func costing(token string, units int64) Request {
	return Request{Secret: []byte(token), Cost: Cost{int32(units - 1)}}
}

func (r *quotaRig) spend(want Reason, units int64) Limit {
	r.t.Helper()
	verdict := r.Check(r.t.Context(), costing(r.token, units))
	equal(r.t, "reason", verdict.Reason, want)
	return verdict.Limit
}

// exhaust returns how many requests v accepts before a quota refuses one.
func (r *quotaRig) exhaust(v *Verifier) (accepted int64) {
	r.t.Helper()
	for ; ; accepted++ {
		if verdict := v.Verify(r.t.Context(), "", []byte(r.token)); !verdict.Accepted() {
			equal(r.t, "reason", verdict.Reason, QuotaSpent)
			return accepted
		}
	}
}

// recorded returns what the ledger has granted of id's present month, and how often it was
// asked about anything, once the verifier has nothing more to ask.
func (r *quotaRig) recorded(id string) (granted int64, asks int) {
	r.limiter.mu.Lock()
	idle := r.limiter.wake()
	r.limiter.mu.Unlock()
	<-idle
	r.ledger.mu.Lock()
	defer r.ledger.mu.Unlock()
	return sum(r.ledger.granted[AccountOf(id, shadow.Month, r.clock.now())]), len(r.ledger.asks)
}

func (r *quotaRig) wantRecorded(id string, want int64) {
	r.t.Helper()
	granted, _ := r.recorded(id)
	equal(r.t, "recorded for "+id, granted, want)
}

// holdLedger keeps every call from being recorded until release is called. called gets a value for the first.
func (r *quotaRig) holdLedger() (called <-chan struct{}, release func()) {
	began, shut := make(chan struct{}, 1), make(chan struct{})
	r.ledger.around.Store(new(func(record func()) error {
		r.ledger.around.Store(nil)
		began <- struct{}{}
		<-shut
		record()
		return nil
	}))
	return began, func() { close(shut) }
}

func (r *quotaRig) awaitWaiters(want int) {
	r.t.Helper()
	r.await("waiters", want, func() int {
		r.limiter.mu.Lock()
		defer r.limiter.mu.Unlock()
		return len(r.limiter.waiters)
	})
}

func TestQuotaIsDescribedAndEndsWithItsPeriod(t *testing.T) {
	r := newQuotaRig(t)
	for period, reset := range map[shadow.Period]time.Duration{
		shadow.Hour: time.Hour, shadow.Day: 12 * time.Hour, shadow.Month: 16*24*time.Hour + 12*time.Hour, shadow.Total: 0,
	} {
		r.setQuota("ci", 10, period)
		equal(t, "limit", r.spend(Accepted, 0), Limit{Size: 10, Remaining: 10, Reset: reset})
		equal(t, "limit", r.spend(Accepted, 7), Limit{Size: 10, Remaining: 3, Reset: reset})
		equal(t, "limit", r.spend(QuotaSpent, 4), Limit{Size: 10, Remaining: 3, Reset: reset, RetryAfter: reset})
		r.spend(Accepted, 3)
		r.spend(Accepted, 0)
		r.move(reset - 1)
		r.spend(QuotaSpent, 1)
		if r.move(1); period != shadow.Total {
			r.spend(Accepted, 10)
		}
		r.move(-reset)
		r.spend(QuotaSpent, 1) // a clock that steps back finds the period as it left it
	}
}

func TestRequestSpendsFromAllItsLimitsOrFromNone(t *testing.T) {
	r := newQuotaRig(t)
	r.setQuota("ci", 10, shadow.Month)
	r.setQuota("acme", 6, shadow.Month)
	r.setRate("ci", 3, time.Hour)
	equal(t, "the least left", r.spend(Accepted, 5).Size, 6)
	equal(t, "the one that refused", r.spend(QuotaSpent, 2).Size, 6)
	r.setQuota("acme", 100, shadow.Month)
	equal(t, "the one that refused", r.spend(QuotaSpent, 6).Size, 10)
	r.spend(Accepted, 0)
	r.spend(Accepted, 1)
	r.spend(RateLimited, 1)
	r.spend(RateLimited, 1000) // the rate comes first
	r.ReturnGrants(t.Context())
	r.wantRecorded("ci", 6)
	r.wantRecorded("acme", 6)
}

func TestNewSizeKeepsWhatWasSpent(t *testing.T) {
	r := newQuotaRig(t)
	r.setQuota("acme", 10_000, shadow.Month)
	r.spend(Accepted, 400)
	r.wantRecorded("acme", 800)
	r.setQuota("acme", 410, shadow.Month)
	r.wantRecorded("acme", 400)
	equal(t, "accepted when lowered", r.exhaust(r.Verifier), 10)
	r.setQuota("acme", 5, shadow.Month)
	equal(t, "remaining when overdrawn", r.spend(Accepted, 0).Remaining, 0)
	r.setQuota("acme", 500, shadow.Month)
	equal(t, "accepted when raised", r.exhaust(r.Verifier), 90)

	r.delete("acme")
	r.token = r.createOwned("ci", "acme")
	r.setQuota("acme", 500, shadow.Month)
	equal(t, "accepted when made again", r.exhaust(r.Verifier), 0)
}

func TestGrantEndsWithItsPeriod(t *testing.T) {
	r := newQuotaRig(t)
	r.setQuota("ci", 1000, shadow.Month)
	r.spend(Accepted, 40)
	r.wantRecorded("ci", 80)
	r.move(31 * 24 * time.Hour)
	r.ledger.around.Store(new(func(func()) error { return errors.New("cut off") }))
	r.spend(Unavailable, 1)
}

func TestGrantsAreSmallAndFew(t *testing.T) {
	const size = 1000
	r := newQuotaRig(t)
	r.setQuota("ci", size, shadow.Month)
	for spent := int64(1); spent <= size; spent++ {
		r.spend(Accepted, 1)
		if granted, _ := r.recorded("ci"); granted < spent || granted-spent > min(spent, size/20) {
			t.Fatalf("%d are granted when %d are spent", granted, spent)
		}
	}
	_, asks := r.recorded("ci")
	if waited := r.ledger.asks[1:asks]; asks > 50 || waited[len(waited)/2].Need != 0 {
		t.Errorf("%d asks, which are %+v", asks, waited)
	}
	r.spend(QuotaSpent, 1)
	_, later := r.recorded("ci")
	equal(t, "asks once nothing is left", later, asks)
}

func TestNothingIsSpentBeforeItIsRecorded(t *testing.T) {
	r := newQuotaRig(t)
	free := r.create("free", generate())
	r.spend(Accepted, 1)
	r.setQuota("acme", 100, shadow.Month)
	called, release := r.holdLedger()
	waiting := r.begin(t.Context(), "", r.token)
	<-called
	if verdict, done := r.Batch(t.Context()).TryCheck(costing(r.token, 1)); done {
		t.Fatalf("before the grant is recorded: %+v", verdict)
	}
	r.expect(Accepted, oneHash, "", free)

	ctx, hangUp := context.WithCancel(t.Context())
	gone := r.begin(ctx, "", r.token)
	r.awaitWaiters(2)
	hangUp()
	r.finish(Unavailable, gone)
	equal(t, "verdicts before the grant", len(waiting), 0)
	release()
	r.finish(Accepted, waiting)
	r.ReturnGrants(t.Context())
	r.wantRecorded("acme", 1)
}

func TestCostlyRequestIsNotOvertaken(t *testing.T) {
	r := newQuotaRig(t)
	r.setQuota("acme", 1000, shadow.Month)
	r.spend(Accepted, 50)
	r.wantRecorded("acme", 100)
	called, release := r.holdLedger()
	costly := make(chan Reason)
	go func() { costly <- r.Check(t.Context(), costing(r.token, 950)).Reason }()
	<-called
	cheap := r.begin(t.Context(), "", r.token)
	r.awaitWaiters(2)
	release()
	r.finish(Accepted, costly)
	r.finish(QuotaSpent, cheap)
}

func TestGrantThatIsUnderWayIsReturnedToo(t *testing.T) {
	r := newQuotaRig(t)
	r.setQuota("acme", 10_000, shadow.Month)
	r.spend(Accepted, 100)
	r.wantRecorded("acme", 200)
	called, release := r.holdLedger()
	r.spend(Accepted, 100)
	<-called
	r.ReturnGrant(AccountOf("acme", shadow.Month, r.clock.now()))
	release()
	r.wantRecorded("acme", 200)
}

func TestFailingLedgerFailsClosedAndLosesNothing(t *testing.T) {
	r := newQuotaRig(t)
	r.setQuota("acme", 1000, shadow.Month)
	r.spend(Accepted, 40)
	r.wantRecorded("acme", 80)
	r.ledger.around.Store(new(func(record func()) error {
		record()
		return errors.New("the reply was lost")
	}))
	for range 40 {
		r.spend(Accepted, 1)
	}
	r.spend(Unavailable, 1)
	_, asks := r.recorded("acme")
	r.spend(Unavailable, 1)
	r.spend(QuotaSpent, 921)
	_, later := r.recorded("acme")
	equal(t, "asks during the pause", later, asks)
	equal(t, "failures are counted", r.Stats().FailedGrants > 0, true)

	r.ledger.around.Store(nil)
	r.move(askPause)
	equal(t, "accepted afterwards", r.exhaust(r.Verifier), 920)
}

func TestQuotaNeedsALedger(t *testing.T) {
	r := newQuotaRig(t)
	r.setQuota("acme", 1, shadow.Month)
	r.open(Options{})
	r.spend(Unavailable, 1)
	r.spend(Unavailable, 0)
	r.open(Options{IgnoreQuotas: true})
	r.spend(Accepted, 2)
}

func TestHostsThatShareALedgerShareTheQuota(t *testing.T) {
	r := newQuotaRig(t)
	r.ledger.hosts = 2
	r.setQuota("acme", 1000, shadow.Month)
	r.spend(Accepted, 30)
	r.wantRecorded("acme", 60)
	other := New(r.store, Options{Ledger: r.ledger, Now: r.clock.now})
	equal(t, "accepted by the other host", r.exhaust(other), 940)
	equal(t, "wait", other.Check(t.Context(), costing(r.token, 1)).Limit.RetryAfter, retrySoon)

	r.ReturnGrant(AccountOf("acme", shadow.Month, r.clock.now()))
	r.wantRecorded("acme", 970)
	r.move(retrySoon)
	equal(t, "accepted once the first has returned its grant", r.exhaust(other), 30)
	equal(t, "accepted by the first", r.exhaust(r.Verifier), 0)
}

func TestManyClientsGetExactlyTheQuota(t *testing.T) {
	for _, size := range []int64{1, 19, 1000, 20_000} {
		r := newQuotaRig(t)
		tokens := []string{r.token, r.createOwned("b", "acme"), r.createOwned("c", "acme")}
		r.setQuota("acme", size, shadow.Month)
		r.setQuota("b", size/3+1, shadow.Day)
		var spent [3]atomic.Int64
		var clients sync.WaitGroup
		for i := range 48 {
			clients.Go(func() {
				random := rand.New(rand.NewPCG(uint64(size), uint64(i)))
				for most := int64(100); most > 0; {
					cost := 1 + random.Int64N(most)
					if verdict := r.Check(t.Context(), costing(tokens[i%3], cost)); verdict.Accepted() {
						spent[i%3].Add(cost)
					} else if most = cost - 1; verdict.Reason != QuotaSpent {
						t.Errorf("%+v", verdict)
					}
				}
			})
		}
		clients.Wait()
		equal(t, "spent", spent[0].Load()+spent[1].Load()+spent[2].Load(), size)
		equal(t, "b is within its own quota", spent[1].Load() <= size/3+1, true)
	}
}

func TestAccountsOfEndedPeriodsAreReturnedAndDropped(t *testing.T) {
	r := newQuotaRig(t)
	r.setQuota("ci", 1000, shadow.Hour)
	first := AccountOf("ci", shadow.Hour, r.clock.now())
	for range 10 {
		r.spend(Accepted, 5)
		r.recorded("ci")
		r.move(time.Hour)
	}
	equal(t, "accounts", len(r.limiter.accounts), 2)
	equal(t, "recorded for the first hour", sum(r.ledger.granted[first]), 5)
}
