package verifycache

import (
	"bytes"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

func (r *rig) handover() []byte {
	r.t.Helper()
	var data bytes.Buffer
	r.must(r.WriteHandover(&data))
	return data.Bytes()
}

// restart replaces the verifier and its store, as a new process would.
func (r *rig) restart(options Options, handover []byte) error {
	r.t.Helper()
	r.must(r.store.Close())
	r.open(options)
	return r.ReadHandover(bytes.NewReader(handover))
}

func TestWarmRestartCostsNoHash(t *testing.T) {
	eachKind(t, func(r *rig, secret, wrong string) {
		r.create("ci", secret)
		r.expect(Accepted, oneHash, "ci", secret)
		for range 2 {
			handover := r.handover()
			equal(r.t, "the secret is in the handover", bytes.Contains(handover, []byte(secret)), false)
			r.must(r.restart(Options{}, handover))
			r.expect(Accepted, noHash, "ci", secret)
		}
		equal(r.t, "a wrong secret", r.Verify(r.t.Context(), "ci", []byte(wrong)).Reason, Invalid)
	})
}

func TestEditsWhileDownCount(t *testing.T) {
	for _, badAtStart := range []bool{false, true} {
		r := newRig(t, Options{})
		tokens := r.createMany(4)
		for _, token := range tokens {
			r.expect(Accepted, oneHash, "", token)
		}
		handover := r.handover()
		r.delete("t0")
		r.rotate("t1", forge(tokens[1]), 0)
		r.change("t2", func(t *shadow.Token) { t.Disabled = true })
		if badAtStart {
			r.must(os.Rename(r.path, r.path+".away"))
			r.must(r.restart(Options{}, handover))
			r.must(os.Rename(r.path+".away", r.path))
		} else {
			r.must(r.restart(Options{}, handover))
		}
		r.expect(Invalid, noHash, "", tokens[0])
		r.expect(Invalid, oneHash, "", tokens[1])
		r.expect(Disabled, noHash, "", tokens[2])
		r.expect(Accepted, noHash, "", tokens[3])
	}
}

func TestBucketsRefillWhileDown(t *testing.T) {
	r, token := limitedRig(t, 60, time.Minute)
	r.drain(token)
	handover := r.handover()
	r.move(7 * time.Second)
	r.must(r.restart(Options{}, handover))
	equal(t, "accepted", r.drain(token), 7)
}

func TestDisabledCacheHandsOverOnlyBuckets(t *testing.T) {
	r, token := limitedRig(t, 1, time.Hour)
	r.drain(token)
	r.must(r.restart(Options{NoCache: true}, r.handover()))
	equal(t, "enabled", r.Stats().CacheEnabled, false)
	r.expect(RateLimited, oneHash, "", token)
	r.must(r.restart(Options{}, r.handover()))
	equal(t, "key size", len(r.cache.Load().key), keySize)
	r.expect(RateLimited, oneHash, "", token)
}

func TestHandoverKeepsToTheCacheSize(t *testing.T) {
	r := newRig(t, Options{})
	for _, token := range r.createMany(5) {
		r.expect(Accepted, oneHash, "", token)
	}
	r.must(r.restart(Options{CacheSize: 2}, r.handover()))
	equal(t, "entries", r.Stats().Entries, 2)
}

func TestBadHandoverChangesNothing(t *testing.T) {
	r, token := limitedRig(t, 1, time.Hour)
	r.drain(token)
	good := r.handover()
	altered := func(alter func(*handover)) []byte {
		h, err := readHandover(bytes.NewReader(good))
		r.must(err)
		alter(h)
		var data bytes.Buffer
		r.must(h.write(&data))
		return data.Bytes()
	}
	bad := [][]byte{
		append(bytes.Clone(good), 0),
		bytes.Replace(good, []byte("handover 1"), []byte("handover 2"), 1),
		altered(func(h *handover) { h.Key = nil }),
		altered(func(h *handover) { h.Entries = h.Entries[1:] }),
		altered(func(h *handover) { h.Secrets = append(h.Secrets, savedSecret{}) }),
		altered(func(h *handover) { h.Buckets[0].Requests = 0 }),
		altered(func(h *handover) { h.Buckets[0].FullIn++ }),
	}
	for i := range good {
		flipped := bytes.Clone(good)
		flipped[i] ^= 1
		bad = append(bad, good[:i], flipped)
	}
	r.open(Options{})
	for i, data := range bad {
		if err := r.ReadHandover(bytes.NewReader(data)); err == nil || strings.Contains(err.Error(), "$") {
			t.Fatalf("handover %d: got %v", i, err)
		}
	}
	r.expect(Accepted, oneHash, "", token)
}

// The sample stands for what an older daemon hands over at an upgrade: never change it.
func TestHandoverVersion1OpensWhole(t *testing.T) {
	sample, err := os.ReadFile("testdata/handover1")
	r := newRig(t, Options{})
	r.must(err)
	r.clock.start = time.Unix(2e9, 0)
	hash, err := shadow.ParseHash("{SHA}qvTGHdzF6KLavt4PO0gs2a6pQ00=")
	r.must(err)
	r.put(shadow.Token{ID: "mail", Current: shadow.Credential{Hash: hash}, Rate: shadow.Rate{Requests: 3, Per: time.Hour}})
	r.must(r.restart(Options{}, sample))
	equal(t, "remaining", r.expect(Accepted, noHash, "mail", "hello").Limit.Remaining, 1)
}
