package verifycache

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

func (r *rig) setRate(id string, requests int, per time.Duration) {
	r.t.Helper()
	r.change(id, func(t *shadow.Token) { t.Rate = shadow.Rate{Requests: requests, Per: per} })
	r.store.Reload()
}

// limitedRig has the token "ci", with a rate.
func limitedRig(t *testing.T, requests int, per time.Duration) (r *rig, token string) {
	r = newRig(t, Options{})
	token = r.create("ci", generate())
	r.setRate("ci", requests, per)
	return r, token
}

// drain returns how many requests are accepted before the rate refuses one.
func (r *rig) drain(token string) (accepted int) {
	r.t.Helper()
	for ; accepted < 10_000; accepted++ {
		if verdict := r.Verify(r.t.Context(), "", []byte(token)); !verdict.Accepted() {
			equal(r.t, "reason", verdict.Reason, RateLimited)
			break
		}
	}
	return accepted
}

func TestBucketRefillsEvenly(t *testing.T) {
	r, token := limitedRig(t, 3, time.Minute)
	equal(t, "limit", r.expect(Accepted, oneHash, "", token).Limit, Limit{Size: 3, Remaining: 2, Reset: 20 * time.Second})
	equal(t, "limit", r.expect(Accepted, noHash, "", token).Limit, Limit{Size: 3, Remaining: 1, Reset: 40 * time.Second})
	equal(t, "limit", r.expect(Accepted, noHash, "", token).Limit, Limit{Size: 3, Reset: time.Minute})
	equal(t, "limit", r.expect(RateLimited, noHash, "", token).Limit, Limit{Size: 3, Reset: time.Minute, RetryAfter: 20 * time.Second})
	r.move(20*time.Second - 1)
	equal(t, "wait", r.expect(RateLimited, noHash, "", token).Limit.RetryAfter, 1)
	r.move(1)
	equal(t, "accepted", r.drain(token), 1)
	r.move(time.Hour)
	equal(t, "accepted", r.drain(token), 3)
}

func TestManyClientsGetExactlyWhatTheBucketAllows(t *testing.T) {
	const rate, clients, steps = 700, 64, 10
	r, token := limitedRig(t, rate, time.Second)
	var accepted atomic.Int64
	for range steps + 1 {
		var callers sync.WaitGroup
		for range clients {
			callers.Go(func() {
				for r.Verify(t.Context(), "", []byte(token)).Accepted() {
					accepted.Add(1)
					r.Verify(t.Context(), "", []byte(forge(token)))
				}
			})
		}
		callers.Wait()
		r.move(time.Second / steps)
	}
	equal(t, "accepted from a full bucket and in one second", accepted.Load(), 2*rate)
}

func TestReasonsHaveAnOrderAndRefusalsSpendNothing(t *testing.T) {
	r, token := limitedRig(t, 1, time.Hour)
	inside := netip.MustParseAddr("192.0.2.1")
	r.change("ci", func(t *shadow.Token) {
		t.Disabled, t.Expires, t.CIDRs = true, time.Unix(1e9, 0), []netip.Prefix{netip.PrefixFrom(inside, 32)}
	})
	request := Request{Secret: []byte(token), Scopes: []string{"admin"}}
	full := Limit{Size: 1, Remaining: 1}
	equal(t, "limit", r.expect(Invalid, oneHash, "", forge(token)).Limit, Limit{})
	equal(t, "limit", r.expectRequest(Disabled, oneHash, request).Limit, full)
	r.change("ci", func(t *shadow.Token) { t.Disabled = false })
	r.expectRequest(Expired, oneHash, request)
	r.change("ci", func(t *shadow.Token) { t.Expires = time.Time{} })
	r.expectRequest(WrongAddress, oneHash, request)
	request.Address = inside
	equal(t, "limit", r.expectRequest(LacksScope, noHash, request).Limit, full)
	r.expectRequest(Accepted, noHash, Request{Secret: []byte(token), Address: inside})
	equal(t, "limit", r.expectRequest(LacksScope, noHash, request).Limit, Limit{Size: 1, Reset: time.Hour})
	r.expectRequest(RateLimited, noHash, Request{Secret: []byte(token), Address: inside})
}

func TestNothingButTimeRefillsABucket(t *testing.T) {
	r, token := limitedRig(t, 5, time.Hour)
	equal(t, "accepted", r.drain(token), 5)
	for name, do := range map[string]func(){
		"a flush":            r.FlushCache,
		"turning it off":     func() { r.DisableCache(); r.EnableCache() },
		"an edit":            func() { r.change("ci", func(t *shadow.Token) { t.Comment = "edited" }) },
		"a rotation":         func() { token = r.rotate("ci", generate(), 0) },
		"changing the rate":  func() { r.setRate("ci", 500, time.Hour); r.setRate("ci", 5, time.Hour) },
		"clearing the rate":  func() { r.setRate("ci", 0, 0); r.setRate("ci", 5, time.Hour) },
		"a warm restart":     func() { r.must(r.restart(Options{}, r.handover())) },
		"a typo and its fix": func() { r.rewrite(`"rate"`, `"rat"`); r.store.Reload(); r.rewrite(`"rat"`, `"rate"`) },
	} {
		do()
		equal(t, "accepted after "+name, r.drain(token), 0)
	}
}

func TestChangedRateKeepsWhatWasSpent(t *testing.T) {
	const day = 24 * time.Hour
	r, token := limitedRig(t, 5, day)
	equal(t, "accepted", r.drain(token), 5)
	early := r.Batch(t.Context())
	r.move(1)
	r.setRate("ci", 8, day)
	equal(t, "accepted at a higher rate", r.drain(token), 3)
	equal(t, "a request from before the edit", early.Check(t.Context(), Request{Secret: []byte(token)}).Reason, RateLimited)
	equal(t, "accepted after that request", r.drain(token), 0)
	r.setRate("ci", 2, time.Second)
	equal(t, "accepted at a lower size", r.drain(token), 0)
	r.move(time.Second / 2)
	equal(t, "accepted once the new rate has regained one", r.drain(token), 1)
}

func TestFullBucketsAreDropped(t *testing.T) {
	r, token := limitedRig(t, 5, time.Minute)
	buckets := func() int {
		r.ReturnGrants(t.Context()) // waits for the sweep
		return len(r.limiter.buckets)
	}
	r.expect(Accepted, oneHash, "", r.create("free", generate()))
	equal(t, "buckets", buckets(), 0)
	r.expect(Accepted, oneHash, "", token)
	equal(t, "buckets", buckets(), 1)

	r.move(sweepInterval)
	other := r.create("other", generate())
	r.setRate("other", 1, time.Hour)
	equal(t, "accepted", r.drain(other), 1)
	equal(t, "buckets", buckets(), 1)
	equal(t, "accepted after the sweep", r.drain(other), 0)
}

func TestAddressRanges(t *testing.T) {
	r := newRig(t, Options{})
	token := []byte(r.createForeign("ci", foreignToken))
	r.change("ci", func(t *shadow.Token) {
		t.CIDRs = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("2001:db8::/32")}
	})
	for text, want := range map[string]Reason{
		"192.0.2.255": Accepted, "::ffff:192.0.2.1": Accepted, "2001:db8::1": Accepted,
		"192.0.3.0": WrongAddress, "::192.0.2.1": WrongAddress, "2001:db9::": WrongAddress, "unknown": WrongAddress,
	} {
		address, _ := netip.ParseAddr(text)
		r.expectRequest(want, noHash, Request{Secret: token, Address: address})
	}
}

func TestIssuerOpensOnlyTheManagementAPI(t *testing.T) {
	r, token := limitedRig(t, 1, time.Hour)
	asIssuer := Request{Secret: []byte(token), Issuer: true}
	r.expectRequest(LacksScope, oneHash, asIssuer)
	r.change("ci", func(t *shadow.Token) { t.Issues = &shadow.Issuer{Prefix: "cust-"} })
	r.expect(LacksScope, oneHash, "", token)
	r.expectRequest(Accepted, noHash, asIssuer)
	r.expectRequest(RateLimited, noHash, asIssuer)
}
