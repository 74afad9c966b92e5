package crypt

import (
	"os"
	"strings"
	"testing"

	"github.com/go-json-experiment/json"
)

// A sample is a hash that another program made.
type sample struct {
	Scheme string `json:"scheme"`
	MadeBy string `json:"made_by"`
	Secret string `json:"secret"`
	Hash   string `json:"hash"`
}

// samples returns three secrets under each scheme, and then a spread of
// costs, salts and secret lengths from each tool.
func samples(t testing.TB) []sample {
	t.Helper()
	var all []sample
	for _, path := range []string{"testdata/hashes.json", "testdata/tools.json"} {
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		var some []sample
		if err := json.Unmarshal(data, &some); err != nil || len(some) == 0 {
			t.Fatalf("%s: %d samples, error %v", path, len(some), err)
		}
		all = append(all, some...)
	}
	return all
}

func mustParse(t testing.TB, text string) Hash {
	t.Helper()
	h, err := Parse(text)
	if err != nil {
		t.Fatalf("Parse(%q): %v", text, err)
	}
	return h
}

var cheap = Cost{MemoryKiB: 8, Passes: 1, Threads: 1}

func TestSamplesVerify(t *testing.T) {
	for _, s := range samples(t) {
		t.Run(s.MadeBy, func(t *testing.T) {
			h := mustParse(t, s.Hash)
			if h.Scheme() != s.Scheme || h.Text() != s.Hash || h.TokenOnly() {
				t.Errorf("scheme %q, text %q, token only %v", h.Scheme(), h.Text(), h.TokenOnly())
			}
			if !h.Verify([]byte(s.Secret)) {
				t.Errorf("%s refuses %+q", s.Hash, s.Secret)
			}
			for _, wrong := range []string{"!" + s.Secret[1:], s.Secret + "\x00", ""} {
				if h.Verify([]byte(wrong)) {
					t.Errorf("%s accepts %+q", s.Hash, wrong)
				}
			}
		})
	}
}

// Argon2's digest and SSHA's salt have no fixed length, so some damage to
// them still parses. It must not verify.
func TestDamagedSamplesAreRefused(t *testing.T) {
	for _, s := range samples(t) {
		var damaged []string
		for n := range len(s.Hash) {
			damaged = append(damaged, s.Hash[:n])
		}
		for _, junk := range []string{"A", "AAAA", "=", "$", "$junk", ":x", " ", "\n", "\r\n\r\n", "\x00"} {
			damaged = append(damaged, s.Hash+junk, junk+s.Hash)
		}
		openEnded := s.Scheme == "ssha" || strings.HasPrefix(s.Scheme, "argon2")
		for _, text := range damaged {
			if h, err := Parse(text); err == nil && (!openEnded || h.Verify([]byte(s.Secret))) {
				t.Errorf("%q passes for %q", text, s.Hash)
			}
		}
	}
}

func TestEveryPartOfADigestCounts(t *testing.T) {
	seen := map[string]bool{}
	for _, s := range samples(t) {
		if seen[s.Scheme] {
			continue
		}
		seen[s.Scheme] = true
		offsets := []int{len(s.Hash) - 5, len(s.Hash) - 20}
		if strings.HasPrefix(s.Scheme, "scram") {
			offsets = append(offsets, strings.LastIndex(s.Hash, "$")+1) // the stored key
		}
		for _, i := range offsets {
			text := []byte(s.Hash)
			if text[i] = 'A'; s.Hash[i] == 'A' {
				text[i] = 'B'
			}
			if mustParse(t, string(text)).Verify([]byte(s.Secret)) {
				t.Errorf("%s passes for %s", text, s.Hash)
			}
		}
	}
}

func TestOnlyBcryptIgnoresTheEndOfASecret(t *testing.T) {
	for _, s := range samples(t) {
		if len(s.Secret) < 71 {
			continue
		}
		want := s.Scheme == "bcrypt" && len(s.Secret) >= 72
		if got := mustParse(t, s.Hash).Verify([]byte(s.Secret + "x")); got != want {
			t.Errorf("%s, %d bytes and one more: got %v, want %v", s.MadeBy, len(s.Secret), got, want)
		}
	}
}

func TestZeroHashVerifiesNothing(t *testing.T) {
	var h Hash
	if h.Verify([]byte("x")) || h.Verify(nil) || h.TokenOnly() || h.Scheme() != "" {
		t.Error("the zero Hash acts as a hash")
	}
}

func TestNewArgon2id(t *testing.T) {
	secret := []byte("correct horse")
	h, err := NewArgon2id(secret, DefaultCost())
	if err != nil {
		t.Fatal(err)
	}
	if !strings.HasPrefix(h.Text(), "$argon2id$v=19$m=19456,t=2,p=1$") || h.Weak() {
		t.Errorf("got %s, weak %v", h.Text(), h.Weak())
	}
	if h != mustParse(t, h.Text()) || !h.Verify(secret) || h.Verify([]byte("correct horsf")) {
		t.Errorf("%s does not stand for its secret", h.Text())
	}
	first, _ := NewArgon2id(secret, cheap)
	if second, _ := NewArgon2id(secret, cheap); first == second {
		t.Error("two hashes share a salt")
	}
	if _, err := NewArgon2id(secret, Cost{}); err == nil {
		t.Error("a zero cost is accepted")
	}
	for _, bad := range []string{"", "a\x00b", strings.Repeat("x", 1025)} {
		if _, err := NewArgon2id([]byte(bad), cheap); err == nil {
			t.Errorf("hashed a secret of %d bytes that could never verify", len(bad))
		}
	}
}

func TestNewSHA256(t *testing.T) {
	h := NewSHA256([]byte("abc"))
	if want := mustParse(t, "$sha256$ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"); h != want {
		t.Errorf("got %s, want %s", h.Text(), want.Text())
	}
	if !h.Verify([]byte("abc")) || h.Verify([]byte("abd")) || !h.TokenOnly() || h.Weak() || h.Scheme() != "sha256" {
		t.Errorf("%s is misjudged", h.Text())
	}
}
