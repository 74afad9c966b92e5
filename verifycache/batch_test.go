package verifycache

import (
	"os"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

// try returns the reason that TryCheck gives, or "" if it would have to wait.
func (r *rig) try(id, secret string) Reason {
	r.t.Helper()
	verdict, done := r.Batch(r.t.Context()).TryCheck(Request{ID: id, Secret: []byte(secret)})
	equal(r.t, "has a verdict", verdict != Verdict{}, done)
	return verdict.Reason
}

const mustWait Reason = ""

func TestTryCheckThatMustWaitSpendsAndCountsNothing(t *testing.T) {
	r, token := limitedRig(t, 1, time.Hour)
	r.create("mail", "hunter2")
	for range 200 {
		equal(t, "a cold token", r.try("", token), mustWait)
		equal(t, "a guess", r.try("mail", freshGuess()), mustWait)
	}
	equal(t, "stats", r.Stats(), Stats{CacheEnabled: true})
	r.expect(Accepted, oneHash, "", token)
	equal(t, "a warm token", r.try("", token), RateLimited)
	equal(t, "a forgery", r.try("", forge(token)), Invalid)
	r.expectLeft("mail", 100)
	equal(t, "with the budget spent", r.try("mail", "hunter2"), Busy)
}

func TestFastHashesNeverWait(t *testing.T) {
	for _, noCache := range []bool{false, true} {
		r, token := newRig(t, Options{NoCache: noCache}), generate()
		credential, err := shadow.NewSHA256Credential([]byte(token))
		r.must(err)
		r.put(shadow.Token{ID: "ci", Current: credential})
		r.createForeign("shop", foreignToken)
		r.occupyWorkers()
		equal(t, "a forgery", r.try("", forge(token)), Invalid)
		equal(t, "a sha256 token", r.try("", token), Accepted)
		equal(t, "a foreign token", r.try("", foreignToken), Accepted)
		equal(t, "stats", r.Stats(), Stats{CacheEnabled: !noCache, QueuedTokens: r.Stats().QueuedTokens, QueuedOthers: r.Stats().QueuedOthers})
	}
}

// Otherwise a guesser could send thousands of guesses in one batch, and have the
// correct one accepted before any wrong one had been charged.
func TestTryCheckGivesAtMostOneFreeGuess(t *testing.T) {
	r := budgetRig(t, Options{})
	r.expect(Accepted, oneHash, "mail", "hunter2")
	equal(t, "the cached secret", r.try("mail", "hunter2"), Accepted)
	equal(t, "a guess", r.try("mail", freshGuess()), mustWait)
	equal(t, "the cached secret after a miss", r.try("mail", "hunter2"), mustWait)
	r.expect(Accepted, noHash, "mail", "hunter2")

	r.guess("mail", 40) // the bucket is full again in two seconds
	r.move(2*time.Second - 1)
	equal(t, "the cached secret while the bucket refills", r.try("mail", "hunter2"), mustWait)
	r.move(1)
	equal(t, "the cached secret", r.try("mail", "hunter2"), Accepted)
}

func TestTryBatchNeverOutlivesAnEdit(t *testing.T) {
	r := newRig(t, Options{})
	request := Request{Secret: []byte(r.createForeign("shop", foreignToken))}
	reason := func() Reason {
		batch, ok := r.TryBatch()
		if !ok {
			return mustWait
		}
		return batch.Check(t.Context(), request).Reason
	}
	r.settle()
	equal(t, "reason", reason(), Accepted)
	r.delete("shop")
	if got := reason(); got != mustWait && got != Invalid {
		t.Errorf("a deleted token is %s", got)
	}
	r.must(os.Remove(r.path))
	equal(t, "without a file", reason(), mustWait)
	equal(t, "the zero batch", Batch{}.Check(t.Context(), request).Reason, Unavailable)
}
