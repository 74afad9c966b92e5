package shadow_test

import (
	"crypto/sha256"
	"crypto/sha512"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

func TestWhatAForeignTokenMayBe(t *testing.T) {
	for text, want := range map[string]bool{
		strings.Repeat("k", 19): false, strings.Repeat("k", 20): true, strings.Repeat("k", 1024): true, strings.Repeat("k", 1025): false,
		"with:colons:0123456789~": true, "with a space 0123456789": false, "with-ünicode-0123456789": false, ciToken: false,
	} {
		c, err := shadow.NewForeignCredential([]byte(text))
		if (err == nil) != want || want && (!c.Holds([]byte(text)) || c.Holds([]byte(text+"k")) || c.Key != "" || c.Hash.Weak()) {
			t.Errorf("%.30s: got %v, %v", text, c, err)
		}
	}
}

func TestForeignTokenFindsItsEntry(t *testing.T) {
	now := time.Now()
	// The digest of "short", which is not long enough to be a foreign token.
	const short = `"short": {"hash": "$foreign-sha256$f9b0078b5df596d2ea19010c001bbd009e651de2c57e8fb7e355f31eb9d3f739"}`
	snapshot := parse(t, file(`"acme": `+holdsForeign, short))
	if e, c, ok := snapshot.ByForeignToken([]byte(foreignToken), now); !ok || e.ID() != "acme" || c.Hash.Scheme() != "foreign" {
		t.Errorf("got %v, %v", e, ok)
	}
	hash := expand("FOREIGN")
	for _, wrong := range []string{"short", hash, hash[len(hash)-64:], foreignToken + " ", strings.ToUpper(foreignToken)} {
		if _, _, ok := snapshot.ByForeignToken([]byte(wrong), now); ok || snapshot.BySecret([]byte(wrong)) != nil {
			t.Errorf("%q matches", wrong)
		}
	}
	if _, ok := snapshot.DummyHash(0, now); ok {
		t.Error("a foreign hash is the dummy")
	}
}

func TestForeignTokenThatHasEndedOrIsShared(t *testing.T) {
	const earlier = `{"key": "KEY1", "hash": "SHA256", "previous": [{"hash": "FOREIGN", "until": "PAST"}]}`
	for want, text := range map[string]string{"a": file(`"a": ` + earlier), "a b": file(`"a": `+earlier, `"b": `+holdsForeign)} {
		snapshot := parse(t, text)
		if _, _, ok := snapshot.ByForeignToken([]byte(foreignToken), time.Now()); ok {
			t.Errorf("it is accepted in\n%s", text)
		}
		var found []string
		for _, e := range snapshot.BySecret([]byte(foreignToken)) {
			if found = append(found, e.ID()); want == "a b" {
				wantError(t, e.Fault(time.Now()), "shares a foreign token with")
			}
		}
		if strings.Join(found, " ") != want {
			t.Errorf("it is found in %q, want %q", found, want)
		}
	}
}

func TestSHA512AndSanctum(t *testing.T) {
	const other, both = "other_0123456789abcdefghij", "both_0123456789abcdefghijk"
	by256 := func(id, key, rest string) string {
		return fmt.Sprintf(`%q: {"hash": "$foreign-sha256$%x"%s}`, id, sha256.Sum256([]byte(key)), rest)
	}
	by512 := func(id, key string) string {
		return fmt.Sprintf(`%q: {"hash": "$foreign-sha512$%x"}`, id, sha512.Sum512([]byte(key)))
	}
	snapshot := parse(t, file(
		by256("a", foreignToken, ""), by512("b", other), by256("c", both, ""), by512("d", both),
		by256("locked", "9|"+other, `, "typo": 1`),
	))
	for text, want := range map[string]struct{ accepted, listed string }{
		other: {"b", "b"}, "7|" + other: {"b", "b"}, "123|" + foreignToken: {"a", "a"},
		both: {"", "c d"}, "7|" + both: {"", "c d"}, "9|" + other: {"", "b locked"},
		"|" + other: {}, "x7|" + other: {}, "7|7|" + other: {}, other + "x": {},
	} {
		var accepted string
		if e, _, ok := snapshot.ByForeignToken([]byte(text), time.Now()); ok {
			accepted = e.ID()
		}
		if listed := idsOf(slices.Values(snapshot.BySecret([]byte(text)))); accepted != want.accepted || listed != want.listed {
			t.Errorf("%s: accepted as %q and listed by %q, want %+v", text, accepted, listed, want)
		}
	}
	if c := snapshot.ByID("b").Token().Current; !c.Holds([]byte(other)) || c.Holds([]byte(both)) {
		t.Error("the SHA-512 does not verify its own key alone")
	}
}
