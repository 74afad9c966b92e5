package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/internal/rig"
)

// timeout bounds every wait. No test that passes comes near it.
const timeout = time.Minute

var tokend string // the binary

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "tokend")
	if err == nil {
		defer os.RemoveAll(dir)
		tokend, err = rig.Build(dir)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	m.Run()
}

// A sandbox is a rig.Sandbox whose methods fail its test.
type sandbox struct {
	*rig.Sandbox
	t *testing.T
}

// newSandbox starts with an empty store and no daemon.
func newSandbox(t *testing.T) sandbox {
	t.Helper()
	dir, err := os.MkdirTemp("", "sandbox") // t.TempDir can be too long for a socket
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	s := sandbox{rig.NewSandbox(tokend, dir), t}
	s.run("init")
	return s
}

func (s sandbox) run(args ...string) string {
	s.t.Helper()
	out, err := s.Run("", args...)
	must(s.t, err)
	return out
}

// createWithSecret gives id a secret that tokend did not generate.
func (s sandbox) createWithSecret(id, secret string, flags ...string) {
	s.t.Helper()
	_, err := s.Run(secret, append([]string{"create", id, "--secret-stdin"}, flags...)...)
	must(s.t, err)
}

func (s sandbox) serve(flags ...string) *rig.Process {
	s.t.Helper()
	daemon, err := s.Serve(flags...)
	must(s.t, err)
	stopAtEnd(s.t, daemon)
	return daemon
}

// serveTCP also listens on a loopback port, whose address it returns.
func (s sandbox) serveTCP(flags ...string) (*rig.Process, string) {
	s.t.Helper()
	address := freePort(s.t)
	daemon := s.serve(append(flags, "--listen", address)...)
	must(s.t, daemon.WaitListening("tcp", address))
	return daemon, address
}

// write puts a file in the sandbox and returns its path.
func (s sandbox) write(name, text string) string {
	s.t.Helper()
	path := filepath.Join(s.Dir, name)
	must(s.t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func (s sandbox) breakStore() { s.write(filepath.Base(s.File), "{") }

// exhaustGuessBudget replaces the store with one short secret under a fast hash, and has
// guess try wrong ones until it reports that the guess budget is spent. The daemon
// must run with --guess-rate 1.
func (s sandbox) exhaustGuessBudget(guess func(id, secret string) (busy bool)) {
	s.t.Helper()
	s.write(filepath.Base(s.File), `{"version": 1, "tokens": {"old": {"hash": "{SHA}qvTGHdzF6KLavt4PO0gs2a6pQ00="}}}`)
	for i := range 1000 {
		if guess("old", fmt.Sprint("guess", i)) {
			return
		}
	}
	s.t.Fatal("never told busy")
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

// stopAtEnd also shows the log of a test that failed.
func stopAtEnd(t *testing.T, p *rig.Process) {
	t.Cleanup(func() {
		_ = p.Stop() // some programs exit by the signal
		if t.Failed() {
			t.Log(p.Log())
		}
	})
}

// eventually polls for something that another process does in its own time.
func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(timeout); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func freePort(t *testing.T) string {
	t.Helper()
	address, err := rig.FreePort()
	must(t, err)
	return address
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
