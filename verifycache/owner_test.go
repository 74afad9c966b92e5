package verifycache

import (
	"crypto/sha512"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

// createOwned stores a generated token under owner, which it makes if need be.
func (r *rig) createOwned(id, owner string) string {
	r.t.Helper()
	token := generate()
	r.edit(func(d *shadow.Draft) error {
		if _, err := d.Get(owner); err != nil {
			if _, err := d.Put(shadow.Token{ID: owner, Kind: shadow.KindOwner}); err != nil {
				return err
			}
		}
		_, err := d.Put(shadow.Token{ID: id, Owner: owner, Current: r.credential(token)})
		return err
	})
	return token
}

func TestOwnersLimitsHoldOnTopOfTheTokens(t *testing.T) {
	r := newRig(t, Options{})
	token := r.createOwned("ci", "acme")
	equal(t, "owner", r.expect(Accepted, oneHash, "", token).Owner.ID(), "acme")

	inside := netip.MustParseAddr("192.0.2.1")
	r.change("acme", func(o *shadow.Token) {
		o.Disabled, o.Expires, o.CIDRs = true, time.Unix(1e9, 0), []netip.Prefix{netip.PrefixFrom(inside, 32)}
	})
	verdict := r.expect(Disabled, noHash, "", token)
	equal(t, "a refusal's owner", verdict.Owner, nil)
	equal(t, "cause", verdict.Cause, "its owner is disabled")
	r.change("acme", func(o *shadow.Token) { o.Disabled = false })
	r.expect(Expired, noHash, "", token)
	r.change("acme", func(o *shadow.Token) { o.Expires = time.Time{} })
	r.expect(WrongAddress, noHash, "", token)
	r.expectRequest(Accepted, noHash, Request{Secret: []byte(token), Address: inside})

	r.rewrite(`"cidrs"`, `"typo"`)
	r.expectRequest(Invalid, noHash, Request{Secret: []byte(token), Address: inside})
	r.delete("acme")
	equal(t, "cause", r.expect(Invalid, noHash, "", token).Cause, "its owner is missing or locked")
	r.create("acme", generate())
	r.expect(Invalid, noHash, "", token) // a token is no owner
}

func TestOwnersRateIsSharedAndARefusalSpendsNoRate(t *testing.T) {
	r := newRig(t, Options{})
	first, second := r.createOwned("first", "acme"), r.createOwned("second", "acme")
	r.setRate("acme", 5, time.Hour)
	r.setRate("first", 2, time.Hour)
	r.setRate("second", 4, time.Hour)
	equal(t, "accepted of the first", r.drain(first), 2)
	equal(t, "accepted of the second", r.drain(second), 3)
	equal(t, "the limit that refused", r.expect(RateLimited, noHash, "", second).Limit.Size, 5)
	equal(t, "the longer of two waits", r.expect(RateLimited, noHash, "", first).Limit.RetryAfter, 30*time.Minute)
	r.expectRequest(Accepted, noHash, Request{Secret: []byte(second), Repeat: true})
	r.setRate("acme", 0, 0)
	equal(t, "what the second had left", r.drain(second), 1)
}

func TestExpiresIsTheEarliestEnd(t *testing.T) {
	r := newRig(t, Options{})
	in := func(d time.Duration) time.Time { return r.clock.now().Add(d).Truncate(time.Second) }
	expect := func(token string, want time.Time) {
		t.Helper()
		if got := r.Verify(t.Context(), "", []byte(token)); !got.Accepted() || got.Expires.Sub(want).Abs() >= time.Second {
			t.Fatalf("%s, ending at %v; want %v", got.Reason, got.Expires, want)
		}
	}
	old := r.createOwned("ci", "acme")
	expect(old, time.Time{})
	r.change("ci", func(t *shadow.Token) { t.Expires = in(90 * 24 * time.Hour) })
	current := r.rotate("ci", generate(), time.Minute)
	expect(old, in(time.Minute))
	expect(current, in(90*24*time.Hour))
	r.change("acme", func(o *shadow.Token) { o.Expires = in(time.Hour) })
	expect(old, in(time.Minute))
	expect(current, in(time.Hour))
}

func TestIssuedTokenNeedsAScopeOrAPrefix(t *testing.T) {
	r := newRig(t, Options{})
	issued, staff := []byte(generate()), []byte(r.create("staff", generate()))
	r.put(shadow.Token{ID: "cust-1", Current: r.credential(string(issued)), Scopes: []string{"api"}})
	reason := func(request Request) Reason { return r.Check(t.Context(), request).Reason }
	equal(t, "with no issuer", reason(Request{Secret: issued}), Accepted)

	issuer := shadow.Token{ID: "shop", Current: r.credential(generate()), Issues: &shadow.Issuer{Prefix: "cust-"}}
	for _, step := range []struct {
		name string
		edit func()
	}{
		{"an issuer", func() { r.put(issuer) }},
		{"a disabled issuer", func() { r.change("shop", func(t *shadow.Token) { t.Disabled = true }) }},
		{"a kept prefix", func() { r.delete("shop"); r.put(shadow.KeptPrefix("cust-")) }},
	} {
		step.edit()
		bare := r.Check(t.Context(), Request{Secret: issued})
		if bare.Reason != LacksScope || !strings.Contains(bare.Cause, "a scope or a prefix") {
			t.Fatalf("under %s, a bare request gets %+v", step.name, bare)
		}
		equal(t, "with its scope", reason(Request{Secret: issued, Scopes: []string{"api"}}), Accepted)
		equal(t, "with its prefix", reason(Request{Secret: issued, Prefix: "cust-"}), Accepted)
		equal(t, "with another prefix", reason(Request{Secret: issued, Scopes: []string{"api"}, Prefix: "ops-"}), LacksScope)
		equal(t, "another token, bare", reason(Request{Secret: staff}), Accepted)
		equal(t, "another token, with the prefix", reason(Request{Secret: staff, Prefix: "cust-"}), LacksScope)
	}
}

func TestOnlyAWellFormedTokenThatIsInNoEntryGivesItsKey(t *testing.T) {
	r := newRig(t, Options{})
	token, stranger := r.create("ci", generate()), generate()
	equal(t, "a stranger's", r.expect(Invalid, noHash, "", stranger).UnknownKey, keyOf(stranger))
	equal(t, "a mistyped one's", r.expect(Invalid, noHash, "", mistype(stranger)).UnknownKey, "")
	equal(t, "a forged one's", r.expect(Invalid, oneHash, "", forge(token)).UnknownKey, "")
}

func TestSanctumAndSHA512Tokens(t *testing.T) {
	r := newRig(t, Options{})
	key, long := r.createForeign("laravel", strings.Repeat("k", 40)), strings.Repeat("l", 40)
	equal(t, "id", r.expect(Accepted, noHash, "", "7|"+key).Subject, "laravel")
	r.expectRequest(Accepted, noHash, basic("token", "1234|"+key))
	for _, text := range []string{"|" + key, "x7|" + key, "7|7|" + key, "7|" + key + "k"} {
		r.expect(Invalid, noHash, "", text)
	}
	r.createForeign("whole", "7|"+key)
	equal(t, "id of the whole", r.expect(Accepted, noHash, "", "7|"+key).Subject, "whole")

	hash, err := shadow.ParseHash(fmt.Sprintf("$foreign-sha512$%x", sha512.Sum512([]byte(long))))
	r.must(err)
	r.put(shadow.Token{ID: "django", Current: shadow.Credential{Hash: hash}})
	equal(t, "id by SHA-512", r.expect(Accepted, noHash, "", long).Subject, "django")
	r.createForeign("twice", long)
	r.expect(Invalid, noHash, "", long)
}
