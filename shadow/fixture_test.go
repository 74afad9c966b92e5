package shadow_test

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/tokend/tokend/shadow"
)

// expand stands for the long strings of a file: SHA1 is a hash of "password",
// SHA256 one that is only for generated tokens, and FOREIGN that of foreignToken.
var expand = strings.NewReplacer(
	"SHA1", "{SHA}W6ph5Mm5Pz8GgiULbPgzG37mj9g=",
	"SHA256", "$sha256$"+strings.Repeat("5e", 32),
	"FOREIGN", fmt.Sprintf("$foreign-sha256$%x", sha256.Sum256([]byte(foreignToken))),
	"KEY1", "key000000001", "KEY2", "key000000002", "KEY3", "key000000003", "KEY4", "key000000004", "KEY5", "key000000005",
	"PAST", "2001-01-01T00:00:00Z", "FUTURE", "2999-01-01T00:00:00Z",
).Replace

const (
	foreignToken = "shop_live_0123456789abcdefghijklmnopqrstuv"

	plain   = `{"hash": "SHA1"}`
	proxmox = `{"backup@pbs!nightly":"SHA1","root@pam!old":"SHA1"}`
)

// file lays out members of "tokens" as tokend does.
func file(members ...string) string {
	return expand("{\n  \"version\": 1,\n  \"tokens\": {\n    " + strings.Join(members, ",\n    ") + "\n  }\n}\n")
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func parse(t *testing.T, text string) *shadow.Snapshot {
	t.Helper()
	snapshot, err := shadow.Parse([]byte(text))
	must(t, err)
	return snapshot
}

// saved returns the path of a new file that holds text.
func saved(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "token.shadow")
	must(t, os.WriteFile(path, []byte(text), 0o640))
	return path
}

// replaceFile puts text at path by a rename.
func replaceFile(t *testing.T, path, text string) {
	t.Helper()
	must(t, os.WriteFile(path+".new", []byte(text), 0o640))
	must(t, os.Rename(path+".new", path))
}

func content(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return string(data)
}

func wantContent(t *testing.T, path, want string) {
	t.Helper()
	if got := content(t, path); got != want {
		t.Errorf("the file holds\n%s\nwant\n%s", got, want)
	}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got error %v, want one with %q", err, want)
	}
}

// wantSameMeaning compares every entry's content, and whether it is locked.
func wantSameMeaning(t *testing.T, got, want *shadow.Snapshot) {
	t.Helper()
	if got.Len() != want.Len() {
		t.Fatalf("got %d entries, want %d", got.Len(), want.Len())
	}
	now := time.Now()
	for w := range want.All() {
		g := got.ByID(w.ID())
		if g == nil || (g.Fault(now) == nil) != (w.Fault(now) == nil) {
			t.Fatalf("%q is lost, or locked on one side only", w.ID())
		}
		if fields := shadow.Differences(g.Token(), w.Token()); fields != nil {
			t.Errorf("%q differs in %v", w.ID(), fields)
		}
	}
}

func inUTF16(order binary.AppendByteOrder, text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func newToken(t testing.TB) (secret []byte, credential shadow.Credential) {
	secret = shadow.GenerateToken()
	credential, err := shadow.NewSHA256Credential(secret)
	must(t, err)
	return secret, credential
}

func openUnwatched(t testing.TB, path string, options shadow.Options) *shadow.Store {
	store, err := shadow.OpenUnwatched(path, options)
	must(t, err)
	t.Cleanup(func() { must(t, store.Close()) })
	return store
}

// A logbook collects a store's log, without the parts that vary between runs.
type logbook struct {
	mu    sync.Mutex
	lines strings.Builder
}

func (l *logbook) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lines.Write(line)
}

func (l *logbook) options() shadow.Options {
	return shadow.Options{Logger: slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{
		ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == "time" || a.Key == "file" || a.Key == "digest" {
				return slog.Attr{}
			}
			return a
		},
	}))}
}

// take returns what was logged since it was last called.
func (l *logbook) take() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	defer l.lines.Reset()
	return l.lines.String()
}
