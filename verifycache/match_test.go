package verifycache

import (
	"context"
	"fmt"
	"testing"

	"github.com/tokend/tokend/shadow"
)

// No hash is blocked, so callers arrive before, during and after it.
func TestAColdStampedeCostsOneHash(t *testing.T) {
	r := newRig(t, Options{})
	for i, token := range r.createMany(50) {
		requests := make([]<-chan Reason, 64)
		for j := range requests {
			requests[j] = r.begin(t.Context(), "", token)
		}
		r.finish(Accepted, requests...)
		equal(t, "hashes", r.Stats().Hashes, uint64(i+1))
	}
}

func TestConcurrentMissesShareOneHash(t *testing.T) {
	eachKind(t, func(r *rig, secret, wrong string) {
		r.create("ci", secret)
		release := r.hold()
		var corrects, wrongs []<-chan Reason
		for range 64 {
			corrects = append(corrects, r.begin(r.t.Context(), "ci", secret))
			wrongs = append(wrongs, r.begin(r.t.Context(), "ci", wrong))
		}
		r.awaitCallers(128)
		release()
		r.finish(Accepted, corrects...)
		r.finish(Invalid, wrongs...)
		equal(r.t, "hashes", r.Stats().Hashes, 2)
		equal(r.t, "hashes left", len(r.cache.Load().pending), 0)
	})
}

func TestNothingIsSharedWithTheCacheOff(t *testing.T) {
	r := newRig(t, Options{NoCache: true})
	token := r.create("ci", generate())
	release := r.hold()
	requests := make([]<-chan Reason, 64)
	for i := range requests {
		requests[i] = r.begin(t.Context(), "", token)
	}
	r.awaitQueued(64)
	release()
	r.finish(Accepted, requests...)
	equal(t, "hashes", r.Stats().Hashes, 64)
}

func TestContendedInsertDelaysNobodyAndIsNotLost(t *testing.T) {
	eachKind(t, func(r *rig, secret, _ string) {
		r.create("ci", secret)
		warm := r.create("warm", generate())
		r.expect(Accepted, oneHash, "", warm)

		lock := &r.cache.Load().accepted.mu
		lock.Lock()
		r.expect(Accepted, oneHash, "ci", secret)
		r.expect(Accepted, noHash, "ci", secret)
		r.expect(Accepted, noHash, "", warm)
		equal(r.t, "contended", r.Stats().Contended, 1)
		equal(r.t, "entries", r.Stats().Entries, 1)
		lock.Unlock()

		r.await("entries", 2, func() int { return r.Stats().Entries })
		r.expect(Accepted, noHash, "ci", secret)
	})
}

// insertLate has the hash of secret end only once edit has been made and its
// token cleared. The request itself began before the edit, and is accepted.
func (r *rig) insertLate(id, secret string, edit func()) {
	r.t.Helper()
	r.create(id, secret)
	release := r.hold()
	request := r.begin(r.t.Context(), id, secret)
	r.awaitHeld(1)
	r.letNewOnesPass()
	edit()
	r.store.Reload()
	release()
	r.finish(Accepted, request)
	equal(r.t, "entries after the late insert", r.Stats().Entries, 1)
}

func TestHashThatEndsAfterADeletionAdmitsNobody(t *testing.T) {
	eachKind(t, func(r *rig, secret, other string) {
		r.insertLate("ci", secret, func() { r.delete("ci") })
		r.expect(Invalid, noHash, "ci", secret)
		r.create("ci", other)
		r.expect(Invalid, oneHash, "ci", secret)
		r.expect(Accepted, oneHash, "ci", other)
	})
}

func TestHashThatEndsAfterARotationAdmitsNobody(t *testing.T) {
	eachKind(t, func(r *rig, secret, other string) {
		r.insertLate("ci", secret, func() { r.rotate("ci", other, 0) })
		r.expect(Invalid, oneHash, "ci", secret)
		r.expect(Accepted, oneHash, "ci", other)
	})
}

func TestHashThatEndsAfterAnEditOfStateAdmitsNobody(t *testing.T) {
	for want, edit := range map[Reason]func(*shadow.Token){
		Disabled:   func(t *shadow.Token) { t.Disabled = true },
		Expired:    func(t *shadow.Token) { t.Expires = t.Expires.AddDate(2000, 0, 0) },
		LacksScope: func(t *shadow.Token) { t.Scopes = []string{"read"} },
	} {
		r, token := newRig(t, Options{}), generate()
		r.insertLate("ci", token, func() { r.change("ci", edit) })
		r.expect(want, noHash, "", token, "deploy")
	}
}

func TestLateInsertDoesNotMakeADummyCount(t *testing.T) {
	r := newRig(t, Options{})
	r.insertLate("old", "hunter2", func() { r.rewrite(`"old"`, `"new"`) })
	r.expect(Invalid, oneHash, "old", "hunter2")
}

func TestRequestAfterARotationDoesNotJoinAnEarlierHash(t *testing.T) {
	eachKind(t, func(r *rig, secret, other string) {
		r.insertLate("ci", secret, func() {
			r.rotate("ci", other, 0)
			r.expect(Invalid, oneHash, "ci", secret)
		})
	})
}

func TestHashThatEndsAfterAFlushIsForgotten(t *testing.T) {
	r := newRig(t, Options{})
	token := r.create("ci", generate())
	release := r.hold()
	request := r.begin(t.Context(), "", token)
	r.awaitHeld(1)
	r.FlushCache()
	release()
	r.finish(Accepted, request)
	r.expect(Accepted, oneHash, "", token)
}

// occupyWorkers keeps every worker for generated tokens busy until release.
func (r *rig) occupyWorkers() (release func()) {
	r.t.Helper()
	r.must(r.queue.tokens.workers.Acquire(r.t.Context(), rigCores))
	return func() { r.queue.tokens.workers.Release(rigCores) }
}

// The first caller leaves and reuses its buffer before the hash has begun.
func TestOneCallersLeavingDoesNotFailTheOthers(t *testing.T) {
	r := newRig(t, Options{})
	token := r.create("ci", generate())
	release := r.occupyWorkers()
	ctx, leave := context.WithCancel(t.Context())
	buffer, first := []byte(token), make(chan Reason)
	go func() { first <- r.Verify(ctx, "", buffer).Reason }()
	r.awaitCallers(1)
	second := r.begin(t.Context(), "", token)
	r.awaitCallers(2)

	leave()
	r.finish(Busy, first)
	equal(t, "the caller's buffer", string(buffer), token)
	clear(buffer)
	release()
	r.finish(Accepted, second)
	r.expect(Accepted, noHash, "", token)
}

// abandon makes a request, and leaves once its hash has got as far as await waits for.
func (r *rig) abandon(token string, await func(hashes int)) {
	r.t.Helper()
	ctx, leave := context.WithCancel(r.t.Context())
	request := r.begin(ctx, "", token)
	await(1)
	leave()
	r.finish(Busy, request)
}

func TestAbandonedWorkIsDropped(t *testing.T) {
	for _, noCache := range []bool{false, true} {
		t.Run(fmt.Sprint("no cache: ", noCache), func(t *testing.T) {
			r := newRig(t, Options{NoCache: noCache})
			token := r.create("ci", generate())
			release := r.occupyWorkers()
			r.abandon(token, r.awaitQueued)
			r.awaitQueued(0)
			release()
			equal(t, "hashes", r.Stats().Hashes, 0)
			r.expect(Accepted, oneHash, "", token)
		})
	}
}

func TestCallerWhoHasLeftStartsNoHash(t *testing.T) {
	r := newRig(t, Options{})
	r.create("mail", "hunter2")
	r.settle()
	gone, leave := context.WithCancel(t.Context())
	leave()
	for range budgetBurst {
		r.finish(Busy, r.begin(gone, "mail", "hunter2"))
		equal(t, "queued", r.Stats().QueuedOthers, 0)
	}
	equal(t, "hashes", r.Stats().Hashes, 0)
	r.expect(Busy, noHash, "mail", "hunter2") // each of them asked the cache, and paid
}

func TestNewCallerDoesNotInheritAnAbandonedHash(t *testing.T) {
	r := newRig(t, Options{})
	token := r.create("ci", generate())
	release := r.hold()
	r.abandon(token, r.awaitHeld)

	r.letNewOnesPass()
	r.expect(Accepted, oneHash, "", token)
	release()
	r.awaitQueued(0)
}
