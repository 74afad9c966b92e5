package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

var buildDir string

var buildOnce = sync.OnceValues(func() (string, error) { return Build(buildDir) })

// Main is the TestMain of a package that uses [NewHost].
func Main(m *testing.M) {
	var err error
	if buildDir, err = os.MkdirTemp("", "tokend-build"); err == nil {
		err = os.Chmod(buildDir, 0o711) // for tests that run the binary as another user
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	defer os.RemoveAll(buildDir)
	m.Run()
}

// A Host is a test's sandbox. Its own methods fail the test instead of returning
// an error, and what they start is stopped when the test ends.
type Host struct {
	*Sandbox
	T *testing.T
}

// NewHost returns a host with no store yet. All hosts share one binary.
func NewHost(t *testing.T) *Host {
	t.Helper()
	binary, err := buildOnce()
	Must(t, err)
	dir, err := os.MkdirTemp("", "tokend") // t.TempDir can be too long for a socket
	Must(t, err)
	t.Cleanup(func() { Must(t, os.RemoveAll(dir)) })
	return &Host{NewSandbox(binary, dir), t}
}

// With returns the same host with another binary, such as the release's.
func (h *Host) With(binary string) *Host {
	other := *h.Sandbox
	other.Binary = binary
	return &Host{&other, h.T}
}

// Must runs a verb that must succeed, and returns its stdout.
func (h *Host) Must(args ...string) string {
	h.T.Helper()
	return h.MustWith("", args...)
}

// MustWith is [Host.Must] with text on standard input.
func (h *Host) MustWith(stdin string, args ...string) string {
	h.T.Helper()
	out, err := h.Run(stdin, args...)
	Must(h.T, err)
	return out
}

// Want runs a verb, checks its exit code and a part of its stderr, and returns its stdout.
func (h *Host) Want(code int, stderr string, args ...string) string {
	h.T.Helper()
	o := OutcomeOf(h.Command(args...))
	if o.Code != code || !strings.Contains(o.Stderr, stderr) {
		h.T.Fatalf("tokend %q: got %+v, want exit %d and %q", args, o, code, stderr)
	}
	return o.Stdout
}

// An Outcome is how a command ended.
type Outcome struct {
	Code           int // -1 if it was killed or did not start
	Stdout, Stderr string
}

// OutcomeOf runs cmd. It trims the white space around stdout.
func OutcomeOf(cmd *exec.Cmd) Outcome {
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		return Outcome{Code: -1, Stderr: err.Error()}
	}
	return Outcome{cmd.ProcessState.ExitCode(), strings.TrimSpace(stdout.String()), stderr.String()}
}

// Start runs cmd with its output in the file name.log, which a failed test shows.
func (h *Host) Start(name string, cmd *exec.Cmd) *Process {
	h.T.Helper()
	p, err := Start(cmd, filepath.Join(h.Dir, name+".log"))
	Must(h.T, err)
	h.T.Cleanup(func() {
		_ = p.Stop() // a test that cares how it ends has asked
		if h.T.Failed() {
			log := p.Log()
			h.T.Logf("the end of %s.log:\n%s", name, log[max(0, len(log)-8000):])
		}
	})
	return p
}

// StartListening is [Host.Start] for a server. It returns once address accepts connections.
func (h *Host) StartListening(name string, cmd *exec.Cmd, network, address string) *Process {
	h.T.Helper()
	p := h.Start(name, cmd)
	Must(h.T, p.WaitListening(network, address))
	return p
}

// StartDaemon runs "tokend serve", and returns once its socket accepts connections.
func (h *Host) StartDaemon(flags ...string) *Process {
	h.T.Helper()
	return h.StartListening("tokend", h.Command(append([]string{"serve"}, flags...)...), "unix", h.Socket)
}

// Dial connects to a unix socket.
func (h *Host) Dial(socket string) *Conn {
	h.T.Helper()
	c, err := Dial("unix", socket)
	Must(h.T, err)
	h.T.Cleanup(func() { c.Close() })
	return c
}

// Verdict returns the status that /v1/auth gives a token, or 0 if the daemon cannot be asked.
func (h *Host) Verdict(token string) int {
	reply, _ := h.Ask(Request("GET /v1/auth", "Authorization: Bearer "+token))
	return reply.Status
}

// WantVerdict checks the status that /v1/auth gives a token.
func (h *Host) WantVerdict(token string, status int) {
	h.T.Helper()
	if got := h.Verdict(token); got != status {
		h.T.Fatalf("the daemon answers %d, want %d", got, status)
	}
}

// MustMetrics is [Sandbox.Metrics].
func (h *Host) MustMetrics() map[string]float64 {
	h.T.Helper()
	samples, err := h.Metrics()
	Must(h.T, err)
	return samples
}

// WriteFile puts a file in the host's directory and returns its path.
func (h *Host) WriteFile(name, text string) string {
	h.T.Helper()
	path := filepath.Join(h.Dir, name)
	Must(h.T, os.WriteFile(path, []byte(text), 0o600))
	return path
}
