//go:build integration

package fleet

import (
	"errors"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/internal/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/internal/rig"
)

func TestMain(m *testing.M) {
	os.Setenv("TOKEND_JOURNAL_SOCKET", "") // keep these edits out of the machine's journal
	rig.Main(m)
}

func startEtcd(t *testing.T, flags ...string) etcdrig.Cluster {
	cluster, err := etcdrig.Start(t.TempDir(), 1, nil, flags...)
	rig.Must(t, err)
	t.Cleanup(cluster.Kill)
	return cluster
}

// A host is a store with its own daemon and, once it has joined, its own sync.
type host struct {
	*rig.Sandbox
	t            *testing.T
	name         string
	daemon, sync *rig.Process
}

func newHost(t *testing.T, name string) *host {
	h := &host{Sandbox: rig.TestSandbox(t), t: t, name: name}
	h.startDaemon()
	t.Cleanup(func() {
		if t.Failed() && h.sync != nil {
			t.Logf("sync on %s:\n%s", name, h.sync.Log())
		}
		kill(h.daemon)
		kill(h.sync)
	})
	return h
}

// newFleet returns hosts that follow one fleet, and its token "leaked".
func newFleet(t *testing.T, etcd etcdrig.Cluster, initFlags ...string) (a, b *host, leaked string) {
	a, b = newHost(t, "a"), newHost(t, "b")
	leaked = a.create("leaked")
	a.enter("init", etcd.URLs(), initFlags...)
	b.enter("join", etcd.URLs())
	a.must("fleet", "status", "--wait")
	return a, b, leaked
}

// enter runs "fleet init" or "fleet join", and returns once sync has taken over.
func (h *host) enter(verb, urls string, flags ...string) {
	h.t.Helper()
	h.must(append([]string{"fleet", verb, "--etcd", urls, "--host", h.name}, flags...)...)
	h.startSync()
	h.waitForLog("the mirror is current")
}

func (h *host) startDaemon() {
	var err error
	h.daemon, err = h.Serve()
	rig.Must(h.t, err)
}

func (h *host) startSync(flags ...string) {
	var err error
	h.sync, err = rig.Start(h.Command(append([]string{"sync"}, flags...)...), filepath.Join(h.Dir, "sync.log"))
	rig.Must(h.t, err)
}

func (h *host) waitForLog(text string) {
	h.t.Helper()
	eventually(h.t, "sync logs "+text, func() bool { return strings.Contains(h.sync.Log(), text) })
}

func kill(p *rig.Process) {
	if p != nil {
		_ = p.Signal(syscall.SIGKILL) // fails only if it is gone
		_ = p.Wait()
	}
}

// An outcome is how a command ended.
type outcome struct {
	code           int
	stdout, stderr string
}

func outcomeOf(cmd *exec.Cmd) outcome {
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		return outcome{code: -1, stderr: err.Error()}
	}
	return outcome{cmd.ProcessState.ExitCode(), strings.TrimSpace(stdout.String()), stderr.String()}
}

func (h *host) run(args ...string) outcome { return outcomeOf(h.Command(args...)) }

// want checks a command's exit code and a part of its stderr, and returns its stdout.
func (h *host) want(code int, stderr string, args ...string) string {
	h.t.Helper()
	o := h.run(args...)
	if o.code != code || !strings.Contains(o.stderr, stderr) {
		h.t.Fatalf("%s: tokend %q: got %+v, want exit %d and %q", h.name, args, o, code, stderr)
	}
	return o.stdout
}

func (h *host) must(args ...string) string {
	h.t.Helper()
	return h.want(0, "", args...)
}

func (h *host) create(id string, flags ...string) (token string) {
	h.t.Helper()
	return h.must(append([]string{"create", id, "--scheme", "sha256"}, flags...)...)
}

// verdict returns the daemon's status for a token, or 0 if it cannot be asked.
func (h *host) verdict(token string) int {
	reply, _ := h.Ask(rig.Request("GET /v1/auth", "Authorization: Bearer "+token))
	return reply.Status
}

func (h *host) wantVerdict(token string, status int) {
	h.t.Helper()
	if got := h.verdict(token); got != status {
		h.t.Fatalf("%s answers %d, want %d", h.name, got, status)
	}
}

func (h *host) waitForVerdict(token string, status int) {
	h.t.Helper()
	eventually(h.t, h.name+" answers "+http.StatusText(status), func() bool { return h.verdict(token) == status })
}

func (h *host) text() string {
	text, err := os.ReadFile(h.File)
	if !errors.Is(err, os.ErrNotExist) {
		rig.Must(h.t, err)
	}
	return string(text)
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for began := time.Now(); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Since(began) > 2*time.Minute {
			t.Fatal("still waiting until", what)
		}
	}
}
