package verifycache

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/bcrypt"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

func TestWorkOfARefusal(t *testing.T) {
	r := newRig(t, Options{})
	token := r.create("ci", generate())

	// Token-shaped, with a bad checksum or an unknown KEY.
	for _, id := range []string{"", "ci", "nobody"} {
		r.expect(Invalid, noHash, id, mistype(token))
		r.expect(Invalid, noHash, id, generate())
	}
	// A known KEY that is not cached.
	forged := forge(token)
	r.expect(Invalid, oneHash, "", forged)
	r.expect(Invalid, noHash, "", forged)
	r.expect(Invalid, oneHash, "", forge(token))
	r.expect(Accepted, oneHash, "", token)
	// A known KEY whose secret is cached.
	r.expect(Invalid, noHash, "", forge(token))
	r.expect(Accepted, noHash, "", token)
	// Any other secret, while the store holds only generated tokens.
	r.expect(Invalid, noHash, "ci", "guess")
	r.expect(Invalid, noHash, "nobody", "guess")

	// Any other secret otherwise, whatever the id is.
	r.create("mail", "hunter2")
	r.create("locked", "guess")
	r.rewrite(`"locked": {`, `"locked": {"disabeld": true, `)
	r.expect(Accepted, oneHash, "mail", "hunter2")
	for _, id := range []string{"mail", "nobody", "locked", "ci", "not:an id "} {
		r.expect(Invalid, oneHash, id, "guess")
		r.expect(Invalid, noHash, id, "guess")
		r.expect(Invalid, oneHash, id, "another guess")
	}
	r.expect(Invalid, noHash, "mail", generate())
}

func TestWhatCannotBeASecretCostsNoHash(t *testing.T) {
	r := newRig(t, Options{})
	longest := r.create("mail", strings.Repeat("x", secret.MaxLen))
	for _, id := range []string{"mail", "nobody"} {
		for _, secret := range []string{"", longest + "x", "x\x00"} {
			r.expect(Invalid, noHash, id, secret)
		}
	}
	r.expect(Invalid, noHash, "", longest)
	r.expect(Accepted, oneHash, "mail", longest)
}

func TestIDWithAGeneratedToken(t *testing.T) {
	r := newRig(t, Options{})
	secrets := r.createMany(2)
	r.expect(Invalid, oneHash, "t1", secrets[0])
	for _, id := range []string{"", "t0"} {
		equal(t, "id", r.expect(Accepted, noHash, id, secrets[0]).Entry.ID(), "t0")
	}
	for _, id := range []string{"t1", "T0", "t0 ", "nobody"} {
		r.expect(Invalid, noHash, id, secrets[0])
	}
	r.change("t0", func(t *shadow.Token) { t.Disabled = true })
	r.expect(Invalid, oneHash, "t1", secrets[0])
}

func TestLockedEntryRefusesItsWarmSecret(t *testing.T) {
	eachKind(t, func(r *rig, secret, _ string) {
		r.create("ci", secret)
		r.expect(Accepted, oneHash, "ci", secret)
		r.rewrite(`"ci": {`, `"ci": {"disabeld": true, `)
		r.expect(Invalid, noHash, "ci", secret)
		equal(r.t, "entries", r.Stats().Entries, 0)
	})
}

// With one chosen secret in the store, every dummy hash is against that one.
func TestSecretOfADummyHashIsRefused(t *testing.T) {
	for _, noCache := range []bool{false, true} {
		r := newRig(t, Options{NoCache: noCache})
		secret := r.create("mail", "hunter2")
		r.create("ci", generate())
		r.expect(Accepted, oneHash, "mail", secret)
		entries := r.Stats().Entries
		r.expect(Invalid, oneHash, "nobody", secret)
		r.expect(Invalid, oneHash, "ci", secret)
		equal(t, "entries", r.Stats().Entries, entries)
	}
}

func TestDummyRefusalDoesNotOutliveTheIDsCreation(t *testing.T) {
	r := newRig(t, Options{})
	shared := r.credential("hunter2")
	r.put(shadow.Token{ID: "mail", Current: shared})
	r.expect(Invalid, oneHash, "copy", "hunter2")
	r.put(shadow.Token{ID: "copy", Current: shared})
	r.expect(Accepted, oneHash, "copy", "hunter2")
}

func TestDummyHashesTakeTheSameQueue(t *testing.T) {
	r := newRig(t, Options{})
	r.create("mail", "hunter2")
	release := r.hold()
	first, second := r.begin(t.Context(), "nobody", "guess"), r.begin(t.Context(), "nobody", "guess")
	r.awaitCallers(2)
	equal(t, "queued", r.Stats().QueuedOthers, 1)
	release()
	r.finish(Invalid, first, second)

	r.fillOtherLane()
	r.expect(Busy, noHash, "nobody", "another guess")
	r.expect(Busy, noHash, "mail", "another guess")
}

func (r *rig) createBcrypt(id, secret string) {
	text, err := bcrypt.GenerateFromPassword([]byte(secret), bcrypt.MinCost)
	r.must(err)
	hash, err := shadow.ParseHash(string(text))
	r.must(err)
	r.put(shadow.Token{ID: id, Current: shadow.Credential{Hash: hash}})
}

func TestEachUnknownIDKeepsToOneRealCost(t *testing.T) {
	var scheme string
	r := newRig(t, Options{OnHash: func(s string, _ time.Duration) { scheme = s }})
	r.create("new", "hunter2")
	r.createBcrypt("old", "hunter2")
	seen := make(map[string]bool)
	for i := range 40 {
		id := fmt.Sprint("nobody", i)
		r.expect(Invalid, oneHash, id, "guess")
		first := scheme
		seen[first] = true
		r.FlushCache()
		r.expect(Invalid, oneHash, id, "another guess")
		equal(t, "scheme", scheme, first)
	}
	equal(t, "schemes used", len(seen), 2)
}

// A cached chosen secret says nothing about another: bcrypt reads only 72 bytes.
func TestTwoSecretsMayMatchOneHash(t *testing.T) {
	r := newRig(t, Options{})
	prefix := strings.Repeat("x", 72)
	r.createBcrypt("old", prefix)
	r.expect(Accepted, oneHash, "old", prefix+"a")
	r.expect(Accepted, oneHash, "old", prefix+"b")
}
