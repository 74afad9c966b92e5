package shadow_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/bcrypt"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

func TestRotate(t *testing.T) {
	now := time.Now()
	soon, later := now.Add(time.Minute), now.Add(time.Hour)
	type secrets = []shadow.Credential
	for name, test := range map[string]struct {
		next  string
		until time.Time
		want  secrets
	}{
		"no grace ends all":       {"new", time.Time{}, nil},
		"grace drops the ended":   {"new", later, secrets{{Key: "current", Until: later}, {Key: "live", Until: soon}}},
		"an earlier one returns":  {"live", later, secrets{{Key: "current", Until: later}}},
		"grace that is over, too": {"new", now, secrets{{Key: "live", Until: soon}}},
	} {
		token := shadow.Token{Current: shadow.Credential{Key: "current"}, Previous: secrets{{Key: "live", Until: soon}, {Key: "ended", Until: now}}}
		token.Rotate(shadow.Credential{Key: test.next}, now, test.until)
		if token.Current.Key != test.next || !slices.Equal(token.Previous, test.want) {
			t.Errorf("%s: got %+v", name, token)
		}
	}
}

func TestUnstorableSecrets(t *testing.T) {
	for secret, cause := range map[string]string{
		"": "empty", "a\x00b": "NUL", strings.Repeat("s", 1025): "longer than 1024", strings.Replace(ciToken, "C", "c", 1): "checksum is wrong",
	} {
		_, err := shadow.NewCredential([]byte(secret), shadow.DefaultCost())
		wantError(t, err, cause)
		_, err = shadow.NewSHA256Credential([]byte(secret))
		wantError(t, err, cause)
	}
	_, err := shadow.NewSHA256Credential([]byte("password"))
	wantError(t, err, "generated tokens only")
}

func TestCredentialHoldsItsSecretAlone(t *testing.T) {
	for secret, key := range map[string]string{ciToken: "0123456789AB", strings.Repeat("s", 1024): ""} {
		c, err := shadow.NewCredential([]byte(secret), shadow.DefaultCost())
		must(t, err)
		if c.Key != key || !c.Holds([]byte(secret)) || c.Holds([]byte(secret[1:])) {
			t.Errorf("the credential of %.10s… is wrong", secret)
		}
	}

	long := []byte(strings.Repeat("s", 72))
	text, err := bcrypt.GenerateFromPassword(long, bcrypt.MinCost)
	must(t, err)
	hash, err := shadow.ParseHash(string(text))
	must(t, err)
	if (shadow.Credential{Hash: hash}).Holds(append(long, "other"...)) {
		t.Error("bcrypt vouches for bytes that it does not read")
	}
}

func TestQuote(t *testing.T) {
	for name, want := range map[string]string{
		"tkd_short":              `"tkd_short"`,
		"a\x1b[2J\n\xff":         `"a\x1b[2J\n\xff"`,
		"ci:" + ciToken:          `"ci:tkd_…"`,
		strings.Repeat("i", 999): `"` + strings.Repeat("i", 255) + `…"`,
	} {
		if got := secret.Quote(name); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
