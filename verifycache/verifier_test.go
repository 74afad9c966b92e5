package verifycache

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

func TestAThousandVerifiesCostOneHash(t *testing.T) {
	eachKind(t, func(r *rig, secret, _ string) {
		r.create("ci", secret)
		r.expect(Accepted, oneHash, "ci", secret)
		for range 999 {
			r.expect(Accepted, noHash, "ci", secret)
		}
		equal(r.t, "stats", r.Stats(), Stats{CacheEnabled: true, Entries: 1, Hits: 999, Misses: 1, Hashes: 1})
	})
}

func TestAnEditCostsOnlyTheEditedToken(t *testing.T) {
	r := newRig(t, Options{})
	secrets := r.createMany(5)
	for _, secret := range secrets {
		r.expect(Accepted, oneHash, "", secret)
	}
	r.change("t0", func(t *shadow.Token) { t.Comment = "edited" })
	r.delete("t1")
	r.create("new", generate())
	r.rewrite(`"t2": {`, "\"t2\":\r\n\t{") // a new layout is no edit
	for _, secret := range secrets[2:] {
		r.expect(Accepted, noHash, "", secret)
	}
	equal(t, "entries", r.Stats().Entries, 3)
	r.expect(Accepted, oneHash, "", secrets[0])
	r.expect(Invalid, noHash, "", secrets[1])
}

// The cache is warmed after each edit, so that no verdict here depends on the cache being cleared.
func TestStateActsOnAWarmEntry(t *testing.T) {
	eachKind(t, func(r *rig, secret, wrong string) {
		expires := r.clock.now().Add(time.Hour).Truncate(time.Second)
		r.put(shadow.Token{ID: "ci", Current: r.credential(secret), Scopes: []string{"deploy", "read"}, Expires: expires})
		r.expect(Accepted, oneHash, "ci", secret)
		r.expect(Accepted, noHash, "ci", secret, "read", "deploy")
		for _, lacking := range []string{"admin", "Read", "rea", "deploy read", ""} {
			r.expect(LacksScope, noHash, "ci", secret, "read", lacking)
		}

		r.move(expires.Sub(r.clock.now()) - 1)
		r.expect(Accepted, noHash, "ci", secret)
		r.move(1)
		r.expect(Expired, noHash, "ci", secret, "admin")

		r.change("ci", func(t *shadow.Token) { t.Disabled = true })
		r.expect(Invalid, oneHash, "ci", wrong) // only the correct secret learns the reason
		r.expect(Disabled, oneHash, "ci", secret)
		r.expect(Disabled, noHash, "ci", secret)
	})
}

func TestPreviousSecrets(t *testing.T) {
	r := newRig(t, Options{})
	password := r.create("web", "hunter2")
	first := r.rotate("web", generate(), time.Hour)
	second := r.rotate("web", generate(), 2*time.Hour)
	for secret, key := range map[string]string{password: "", first: keyOf(first), second: keyOf(second)} {
		r.expect(Accepted, oneHash, "web", secret)
		equal(t, "key", r.expect(Accepted, noHash, "web", secret).Key, key)
	}

	r.move(time.Hour)
	r.expect(Invalid, noHash, "web", password)
	r.expect(Accepted, noHash, "web", first)
	r.move(time.Hour)
	r.expect(Invalid, noHash, "web", first)
	r.expect(Accepted, noHash, "web", second)

	third := r.rotate("web", generate(), 0)
	r.expect(Invalid, noHash, "web", second)
	equal(t, "entries", r.Stats().Entries, 0)
	r.expect(Accepted, oneHash, "web", third)
}

func TestPreviousSecretSharesItsTokensState(t *testing.T) {
	r := newRig(t, Options{})
	old := r.create("web", generate())
	r.rotate("web", generate(), time.Hour)
	r.change("web", func(t *shadow.Token) { t.Disabled = true })
	r.expect(Disabled, oneHash, "", old)
}

func TestSubjectIsOnlyEverAStoredID(t *testing.T) {
	r := newRig(t, Options{})
	token := r.create("ci", generate())
	r.create("mail", "hunter2")
	for _, c := range []struct{ id, secret, subject string }{
		{"", token, "ci"},
		{"", forge(token), "ci"},
		{"pasted secret", token, "ci"},
		{"ci", mistype(token), "ci"},
		{"mail", "wrong", "mail"},
		{"pasted secret", "hunter2", ""},
		{"pasted secret", generate(), ""},
	} {
		equal(t, "subject for "+c.id, r.Verify(t.Context(), c.id, []byte(c.secret)).Subject, c.subject)
	}
}

func TestFlushDisableEnable(t *testing.T) {
	r := newRig(t, Options{})
	secret := r.create("ci", "hunter2")
	warm := func() tag {
		t.Helper()
		equal(t, "entries", r.Stats().Entries, 0)
		for _, hashes := range []uint64{oneHash, noHash} {
			r.expect(Accepted, hashes, "ci", secret)
			r.expect(Invalid, hashes, "ci", "wrong")
		}
		return r.cache.Load().tag("ci", []byte(secret))
	}
	first := warm()
	r.EnableCache()
	r.expect(Accepted, noHash, "ci", secret)

	r.FlushCache()
	second := warm()

	r.DisableCache()
	r.FlushCache()
	equal(t, "enabled", r.Stats().CacheEnabled, false)
	r.change("ci", func(t *shadow.Token) { t.Comment = "edited with the cache off" })
	for range 3 {
		r.expect(Accepted, oneHash, "ci", secret)
		r.expect(Invalid, oneHash, "ci", "wrong")
	}

	r.EnableCache()
	if third := warm(); first == second || second == third {
		t.Error("the key outlived its cache")
	}
}

func TestNoCache(t *testing.T) {
	r := newRig(t, Options{NoCache: true})
	token := r.create("ci", generate())
	for range 10 {
		r.expect(Accepted, oneHash, "", token)
	}
	equal(t, "stats", r.Stats(), Stats{Hashes: 10})
}

func TestCacheOutlivesABadFile(t *testing.T) {
	r := newRig(t, Options{})
	secrets := r.createMany(2)
	for _, secret := range secrets {
		r.expect(Accepted, oneHash, "", secret)
	}
	good, err := os.ReadFile(r.path)
	r.must(err)

	r.must(os.WriteFile(r.path, good[:len(good)/2], 0o640))
	r.expect(Unavailable, noHash, "", secrets[0])
	r.must(os.Remove(r.path))
	r.expect(Unavailable, noHash, "", secrets[0])
	r.expect(Unavailable, noHash, "", "not even a token")

	fixed := strings.Replace(string(good), `"t1": {`, `"t1": {"disabled": true, `, 1)
	r.must(os.WriteFile(r.path, []byte(fixed), 0o640))
	r.expect(Accepted, noHash, "", secrets[0])
	r.expect(Disabled, oneHash, "", secrets[1])
}

func TestClosedStoreAdmitsNobody(t *testing.T) {
	r := newRig(t, Options{})
	token := r.create("ci", generate())
	r.expect(Accepted, oneHash, "", token)
	r.must(r.store.Close())
	r.expect(Unavailable, noHash, "", token)
}

func TestOnHashIsToldTheScheme(t *testing.T) {
	var schemes []string
	r := newRig(t, Options{OnHash: func(scheme string, _ time.Duration) { schemes = append(schemes, scheme) }})
	token := r.create("ci", generate())
	r.expect(Accepted, oneHash, "", token)
	r.expect(Accepted, noHash, "", token)
	equal(t, "schemes", strings.Join(schemes, ","), "argon2id")
}
