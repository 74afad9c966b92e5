package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// timeout bounds every wait. No test that passes comes near it.
const timeout = time.Minute

func TestMain(m *testing.M) { rig.Main(m) }

var must = rig.Must

// A sandbox is a host with what the proxies' tests need.
type sandbox struct{ *rig.Host }

// newSandbox starts with an empty store and no daemon.
func newSandbox(t *testing.T) sandbox {
	t.Helper()
	s := sandbox{rig.NewHost(t)}
	s.Must("init")
	return s
}

// createWithSecret gives id a secret that tokend did not generate.
func (s sandbox) createWithSecret(id, secret string, flags ...string) {
	s.T.Helper()
	s.MustWith(secret, append([]string{"create", id, "--secret-stdin"}, flags...)...)
}

// serveTCP also listens on a loopback port, whose address it returns.
func (s sandbox) serveTCP(flags ...string) (*rig.Process, string) {
	s.T.Helper()
	address := freePort(s.T)
	daemon := s.StartDaemon(append(flags, "--listen", address)...)
	must(s.T, daemon.WaitListening("tcp", address))
	return daemon, address
}

func (s sandbox) breakStore() { s.WriteFile(filepath.Base(s.File), "{") }

// exhaustGuessBudget replaces the store with one short secret under a fast hash, and has
// guess try wrong ones until it reports that the guess budget is spent. The daemon
// must run with --guess-rate 1.
func (s sandbox) exhaustGuessBudget(guess func(id, secret string) (busy bool)) {
	s.T.Helper()
	s.WriteFile(filepath.Base(s.File),
		`{"version": 1, "tokens": {"old": {"hash": "{SHA}qvTGHdzF6KLavt4PO0gs2a6pQ00="}}}`)
	for i := range 1000 {
		if guess("old", fmt.Sprint("guess", i)) {
			return
		}
	}
	s.T.Fatal("never told busy")
}

// example reads a file in docs/examples, and replaces each old string of the old,
// new pairs, which must be in it.
func example(t *testing.T, name string, pairs ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("../../../..", "docs", "examples", name))
	must(t, err)
	for i := 0; i < len(pairs); i += 2 {
		if !strings.Contains(string(text), pairs[i]) {
			t.Fatalf("%s does not hold %q", name, pairs[i])
		}
	}
	return strings.NewReplacer(pairs...).Replace(string(text))
}

func freePort(t *testing.T) string {
	t.Helper()
	address, err := rig.FreePort()
	must(t, err)
	return address
}
