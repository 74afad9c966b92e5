//go:build integration

package fleet

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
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
	*rig.Host
	name         string
	daemon, sync *rig.Process

	// For the fault test: how it reaches etcd, and a lock that is held while it is out of the fleet.
	urls   string
	member sync.RWMutex
}

func newHost(t *testing.T, name string) *host {
	h := &host{Host: rig.NewHost(t), name: name}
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
	a.Must("fleet", "status", "--wait")
	return a, b, leaked
}

// enter runs "fleet init" or "fleet join", and returns once sync has taken over.
func (h *host) enter(verb, urls string, flags ...string) {
	h.T.Helper()
	h.Must(append([]string{"fleet", verb, "--etcd", urls, "--host", h.name}, flags...)...)
	h.startSync()
	h.waitForLog("the mirror is current")
}

func (h *host) startDaemon() {
	var err error
	h.daemon, err = h.Serve()
	rig.Must(h.T, err)
}

func (h *host) startSync(flags ...string) {
	var err error
	h.sync, err = rig.Start(h.Command(append([]string{"sync"}, flags...)...), filepath.Join(h.Dir, "sync.log"))
	rig.Must(h.T, err)
}

func (h *host) waitForLog(text string) {
	h.T.Helper()
	rig.Eventually(h.T, "sync logs "+text, func() bool { return strings.Contains(h.sync.Log(), text) })
}

func kill(p *rig.Process) {
	if p != nil {
		_ = p.Signal(syscall.SIGKILL) // fails only if it is gone
		_ = p.Wait()
	}
}

func (h *host) run(args ...string) rig.Outcome { return rig.OutcomeOf(h.Command(args...)) }

func (h *host) create(id string, flags ...string) (token string) {
	h.T.Helper()
	return h.Must(append([]string{"create", id, "--scheme", "sha256"}, flags...)...)
}

func (h *host) waitForVerdict(token string, status int) {
	h.T.Helper()
	rig.Eventually(h.T, h.name+" answers "+http.StatusText(status), func() bool { return h.Verdict(token) == status })
}

func (h *host) text() string {
	text, err := os.ReadFile(h.File)
	if !errors.Is(err, os.ErrNotExist) {
		rig.Must(h.T, err)
	}
	return string(text)
}
