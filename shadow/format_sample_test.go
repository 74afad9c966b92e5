package shadow_test

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

// sample uses every field of version 1, which every later tokend must read.
// Its hashes were made by argon2(1), openssl-passwd(1) and Python's hashlib.
const (
	sample = "testdata/version1.shadow"

	ciToken     = "tkd_0123456789AB_CDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrs0eKLhV"
	webToken    = "tkd_zzzzzzzzzzzz_zzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzz0ZdDkI"
	oldWebToken = "tkd_000000000000_000000000000000000000000000000000000000071700bPTp"
)

var sampleCreated = time.Date(2026, 12, 25, 10, 0, 0, 0, time.UTC)

func TestSampleOpensWhole(t *testing.T) {
	text := content(t, sample)
	snapshot := parse(t, text)
	if want := fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(text))); snapshot.Digest() != want || snapshot.Len() != 3 || snapshot.Proxmox() {
		t.Fatalf("got %d entries and the digest %s", snapshot.Len(), snapshot.Digest())
	}
	ci := snapshot.ByID("ci").Token()
	if !slices.Equal(ci.Scopes, []string{"deploy", "repo:read"}) || ci.Comment != `builds for café "main"` ||
		!ci.Created.Equal(sampleCreated) || !snapshot.ByID("ci").Expires().Equal(sampleCreated.AddDate(0, 3, 0)) {
		t.Errorf("ci is %+v", ci)
	}
	if meta := snapshot.ByID("mirror").Token().Meta; string(meta) != `{"owner": "storage team", "racks": [4, 7]}` {
		t.Errorf("mirror's meta is %s", meta)
	}
}

func TestSampleIsWhatTokendWrites(t *testing.T) {
	snapshot, path := parse(t, content(t, sample)), t.TempDir()+"/token.shadow"
	must(t, shadow.NewEditor(path).EditOrCreate(t.Context(), putting(snapshot.ByID("web").Token(), snapshot.ByID("ci").Token(), snapshot.ByID("mirror").Token())))
	wantContent(t, path, content(t, sample))
}

func TestSampleSecretsVerify(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		verifier := verifycache.New(openUnwatched(t, saved(t, content(t, sample)), shadow.Options{}), verifycache.Options{})
		const expiry = 90 * 24 * time.Hour
		for _, step := range []struct {
			at                time.Duration
			id, secret, scope string
			want              verifycache.Reason
		}{
			{0, "", ciToken, "repo:read", verifycache.Accepted},
			{0, "", ciToken, "repo", verifycache.LacksScope},
			{0, "mirror", "mirror secret", "", verifycache.Disabled},
			{0, "web", "mirror secret", "", verifycache.Invalid},
			{30*time.Minute - 1, "web", "web secret", "", verifycache.Accepted},
			{30 * time.Minute, "web", "web secret", "", verifycache.Invalid},
			{time.Hour - 1, "web", oldWebToken, "", verifycache.Accepted},
			{time.Hour, "web", oldWebToken, "", verifycache.Invalid},
			{expiry - 1, "ci", ciToken, "", verifycache.Accepted},
			{expiry, "ci", ciToken, "", verifycache.Expired},
			{expiry, "", webToken, "", verifycache.Accepted},
		} {
			time.Sleep(time.Until(sampleCreated.Add(step.at)))
			scopes := slices.DeleteFunc([]string{step.scope}, func(s string) bool { return s == "" })
			if got := verifier.Verify(t.Context(), step.id, []byte(step.secret), scopes...).Reason; got != step.want {
				t.Errorf("%+v: got %s", step, got)
			}
		}
	})
}

func TestDummyHashesAreTheLiveSecretsThatAreNotTokens(t *testing.T) {
	snapshot := parse(t, content(t, sample))
	for after, want := range map[time.Duration]int{0: 2, time.Hour: 1} {
		picked := make(map[shadow.Hash]bool)
		for pick := range uint64(10) {
			hash, _ := snapshot.DummyHash(pick, sampleCreated.Add(after))
			if picked[hash] = true; hash.Scheme() != "sha256crypt" {
				t.Errorf("a dummy hash is %q", hash.Scheme())
			}
		}
		if len(picked) != want {
			t.Errorf("after %v there are %d dummy hashes, want %d", after, len(picked), want)
		}
	}

	none := parse(t, file(`"token": {"key": "KEY1", "hash": "SHA256", "previous": [`+ended+`]}`, `"locked": {"hash": "SHA1", "typo": 1}`))
	if _, ok := none.DummyHash(0, time.Now()); ok {
		t.Error("an ended or locked secret is a dummy hash")
	}
}

func TestSampleWithOwnersIsReadAndWritten(t *testing.T) {
	text := content(t, "testdata/version1-owners.shadow")
	snapshot, path := parse(t, text), saved(t, noTokens)
	token, _, ok := snapshot.ByForeignToken([]byte(foreignToken), time.Now())
	if !ok || token.Quota() != (shadow.Quota{Limit: 100, Period: shadow.Day}) || snapshot.IssuedUnder(token.ID()) != "cust-" {
		t.Fatalf("got %v, %v", token, ok)
	}
	if owner, err := snapshot.OwnerOf(token); err != nil || owner.Quota().String() != "1000/month" {
		t.Errorf("got the owner %v, %v", owner, err)
	}
	for e := range snapshot.Entries("") {
		must(t, shadow.Edit(t.Context(), path, putting(e.Token())))
	}
	wantContent(t, path, text)
}
