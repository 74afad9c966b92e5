package shadow_test

import (
	"iter"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

func idsOf(entries iter.Seq[*shadow.Entry]) string {
	var ids []string
	for e := range entries {
		ids = append(ids, e.ID())
	}
	return strings.Join(ids, " ")
}

func TestOwnersAndKeptPrefixesAreNoTokens(t *testing.T) {
	s := parse(t, file(
		`"a": {"hash": "SHA1", "quota": "5/d", "owner": "acme"}`,
		`"acme": {"kind": "owner", "quota": "1000/month", "meta": {"plan": "pro", "seats": [1, 2]}}`,
		`"b": {"hash": "SHA1", "owner": "acme", "typo": 1}`,
		`"bad": {"kind": "owner", "hash": "SHA1"}`,
		`"c": {"hash": "SHA1", "owner": "bad"}`,
		`"d": {"hash": "SHA1", "owner": "a"}`,
		`"prefix:cust-": {"kind": "prefix"}`,
	))
	acme, now := s.ByID("acme"), time.Now()
	for _, c := range []struct{ got, want string }{
		{idsOf(s.All()), "a b c d"},
		{idsOf(s.Owners("")), "acme bad"},
		{idsOf(s.Entries("b")), "b bad c d prefix:cust-"},
		{idsOf(s.OwnedBy("acme")), "a b"},
		{acme.Quota().String(), "1000/month"},
		{acme.Meta("plan") + acme.Meta("seats") + acme.Meta("none"), `"pro"[1, 2]`},
	} {
		if c.got != c.want {
			t.Errorf("got %q, want %q", c.got, c.want)
		}
	}
	if owner, err := s.OwnerOf(s.ByID("a")); owner != acme || err != nil || s.Len() != 4 {
		t.Errorf("got the owner %v, %v, and %d tokens", owner, err, s.Len())
	}
	for id, want := range map[string]string{"c": "is locked", "d": "does not exist"} {
		if _, err := s.OwnerOf(s.ByID(id)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("the owner of %s: got %v", id, err)
		}
	}
	for id, locked := range map[string]bool{"acme": false, "bad": true, "prefix:cust-": false} {
		e := s.ByID(id)
		if _, ok := e.Credential("", now); ok || (e.Fault(now) != nil) != locked {
			t.Errorf("%s: has a secret: %v; fault: %v", id, ok, e.Fault(now))
		}
	}
}

func TestFieldsThatDoNotGoTogether(t *testing.T) {
	for _, member := range []string{
		`"x": {"kind": "owner", "scopes": ["read"]}`, `"x": {"kind": "owner", "owner": "y"}`, `"x": {"kind": "prefix"}`,
		`"x": {"kind": "token", "hash": "SHA1"}`, `"x": {"kind": "", "hash": "SHA1"}`, `"x": {"hash": "SHA1", "owner": ""}`,
		`"x": {"hash": "SHA1", "quota": "1/d", "issues": {"prefix": "a"}}`, `"prefix:": {"kind": "prefix"}`,
		`"prefix:a": {"kind": "prefix", "disabled": true}`, `"prefix:a": {"kind": "owner"}`,
	} {
		for e := range parse(t, file(member)).Entries("") {
			if e.Fault(time.Now()) == nil {
				t.Errorf("%s is not locked", member)
			}
		}
	}
}

func TestIssuedUnder(t *testing.T) {
	path := saved(t, file(
		`"expired": {"hash": "SHA1", "expires": "2001-01-01T00:00:00Z", "issues": {"prefix": "cust-"}}`,
		`"inner": {"hash": "SHA1", "disabled": true, "issues": {"prefix": "cust-a"}}`,
		`"locked": {"hash": "?", "Issues": {"prefix": "job-", "max": 0}}`,
	))
	must(t, shadow.Edit(t.Context(), path, func(d *shadow.Draft) error {
		_, err := d.Put(shadow.KeptPrefix("old-"))
		return err
	}))
	s := parse(t, content(t, path))
	for id, want := range map[string]string{
		"cust-": "cust-", "cust-a1": "cust-", "cust-b": "cust-", "job-1": "job-", "old-1": "old-", "cust": "", "a": "", "z": "",
	} {
		if got := s.IssuedUnder(id); got != want {
			t.Errorf("%s: got %q, want %q", id, got, want)
		}
	}
}
