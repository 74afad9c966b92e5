package verifycache

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

var guessCount atomic.Int64

func freshGuess() string { return fmt.Sprint("guess ", guessCount.Add(1)) }

// guess makes n fresh guesses, each of which must be hashed and refused.
func (r *rig) guess(id string, n int) {
	r.t.Helper()
	for range n {
		r.expect(Invalid, oneHash, id, freshGuess())
	}
}

// expectLeft checks that exactly n guesses are left, by spending them.
func (r *rig) expectLeft(id string, n int) {
	r.t.Helper()
	r.guess(id, n)
	r.expect(Busy, noHash, id, freshGuess())
}

func budgetRig(t *testing.T, options Options) *rig {
	r := newRig(t, options)
	r.create("mail", "hunter2")
	return r
}

func TestBudgetIsAHundredThenTwentyASecond(t *testing.T) {
	for _, id := range []string{"mail", "nobody"} {
		r := budgetRig(t, Options{})
		r.expectLeft(id, 100)
		r.move(50*time.Millisecond - 1)
		r.expectLeft(id, 0)
		r.move(1)
		r.expectLeft(id, 1)
		r.move(time.Second)
		r.expectLeft(id, 20)
		r.move(time.Hour)
		r.expectLeft(id, 100)
	}
}

func TestGuessRate(t *testing.T) {
	r := budgetRig(t, Options{GuessRate: 3})
	r.expectLeft("mail", 100)
	r.move(2 * time.Second)
	r.expectLeft("mail", 6)

	budgetRig(t, Options{GuessRate: -1}).guess("mail", 300)
}

func TestEachIDHasItsOwnBudget(t *testing.T) {
	r := budgetRig(t, Options{})
	r.expectLeft("mail", 100)
	// Two ids share a bucket once in 65,536 times, but hardly three.
	if a, b := r.Verify(t.Context(), "a", []byte("x")), r.Verify(t.Context(), "b", []byte("x")); a.Reason == Busy && b.Reason == Busy {
		t.Error("one id's guesses spent the budget of others")
	}
}

func TestSpentBudgetHidesTheCache(t *testing.T) {
	r := budgetRig(t, Options{})
	r.expect(Accepted, oneHash, "mail", "hunter2")
	r.guess("mail", 99)
	r.expect(Invalid, oneHash, "mail", "known to be wrong")
	before := r.Stats()
	for range 10 {
		r.expect(Busy, noHash, "mail", "hunter2")
		r.expect(Busy, noHash, "mail", "known to be wrong")
	}
	equal(t, "stats", r.Stats(), before)

	r.move(50 * time.Millisecond) // being refused cost nothing
	r.expect(Accepted, noHash, "mail", "hunter2")
}

func TestKnownSecretsSpendAndRefundNothing(t *testing.T) {
	r := budgetRig(t, Options{})
	r.expect(Accepted, oneHash, "mail", "hunter2")
	r.guess("mail", 49)
	r.expect(Invalid, oneHash, "mail", "stale")
	for range 200 {
		r.expect(Accepted, noHash, "mail", "hunter2")
		r.expect(Invalid, noHash, "mail", "stale")
	}
	r.expectLeft("mail", 50)
}

func TestGuessAtAFullQueueSpends(t *testing.T) {
	r := budgetRig(t, Options{})
	r.expect(Accepted, oneHash, "mail", "hunter2")
	r.fillOtherLane()
	for range 100 {
		r.expect(Accepted, noHash, "mail", "hunter2")
		r.expect(Busy, noHash, "mail", freshGuess())
	}
	r.expect(Busy, noHash, "mail", "hunter2")
}

func TestSharedHashSpendsOnceAndIsRefundedIfCorrect(t *testing.T) {
	for _, c := range []struct {
		id, secret string
		want       Reason
		left       int
	}{
		{"mail", "hunter2", Accepted, 90},
		{"mail", "wrong", Invalid, 89},
		{"nobody", "hunter2", Invalid, 89}, // a refund would give the dummy hash's secret away
	} {
		r := budgetRig(t, Options{})
		r.guess(c.id, 10)
		release := r.hold()
		requests := make([]<-chan Reason, 150)
		for i := range requests {
			requests[i] = r.begin(t.Context(), c.id, c.secret)
		}
		r.awaitCallers(len(requests))
		release()
		r.finish(c.want, requests...)
		r.expectLeft(c.id, c.left)
	}
}

func TestOnlyShortSecretsPassTheBudget(t *testing.T) {
	r := newRig(t, Options{})
	long := r.create("mail", strings.Repeat("x", 32))
	token := r.rotate("mail", generate(), time.Hour)
	for i := range 150 {
		r.expect(Invalid, oneHash, "mail", fmt.Sprintf("%032d", i))
		r.expect(Invalid, oneHash, "mail", forge(token))
	}
	r.expectLeft("mail", 100)
	r.expect(Busy, noHash, "mail", long[:31])
	r.expect(Accepted, oneHash, "mail", long)
	r.expect(Accepted, oneHash, "mail", token)
}

func TestBudgetOutlivesAFlushAndEndsWithTheCache(t *testing.T) {
	r := budgetRig(t, Options{})
	r.expectLeft("mail", 100)
	r.FlushCache()
	r.expectLeft("mail", 0)
	r.DisableCache()
	r.guess("mail", 150)
	r.expect(Accepted, oneHash, "mail", "hunter2")
}

// Twenty guessers pass the check while one guess is left, and stop short of
// paying. Each has learnt that its secret is not the cached one.
func TestEveryLookAtTheCacheIsPaidFor(t *testing.T) {
	r := budgetRig(t, Options{})
	r.guess("mail", 99)
	c := r.cache.Load()
	c.mu.Lock()
	var guessers sync.WaitGroup
	for range 20 {
		guessers.Go(func() { r.Verify(t.Context(), "mail", []byte(freshGuess())) })
	}
	r.await("misses", 119, func() int { return int(r.Stats().Misses) })
	c.mu.Unlock()
	guessers.Wait()
	equal(t, "hashes", r.Stats().Hashes, 100)

	r.move(time.Second)
	r.expectLeft("mail", 1)
}
