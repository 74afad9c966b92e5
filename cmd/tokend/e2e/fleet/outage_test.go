//go:build integration

package fleet

import (
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/internal/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/internal/rig"
)

func TestAnOutageWithoutALease(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	a, b, leaked := newFleet(t, etcd)
	before := a.text()
	etcd.Kill()
	a.want(3, "cannot reach etcd at "+etcd.URLs(), "delete", "leaked")
	b.waitForLog("connection refused")
	kill(b.daemon)
	b.startDaemon()
	for _, h := range []*host{a, b} {
		if h.wantVerdict(leaked, http.StatusOK); h.text() != before {
			t.Errorf("the mirror of %s has changed", h.name)
		}
	}

	b.want(0, "repeat there whatever you revoke here", "fleet", "leave", "--force")
	b.must("delete", "leaked")
	b.wantVerdict(leaked, http.StatusUnauthorized)

	// The fleet goes on naming the host that left, and the same sync serves it when it is back.
	rig.Must(t, etcd[0].Start())
	rig.Must(t, etcd.WaitReady())
	a.want(4, "b", "delete", "leaked", "--wait", "1s")
	b.wantVerdict(leaked, http.StatusUnauthorized)
	b.must("fleet", "join", "--etcd", etcd.URLs(), "--host", "b")
	b.waitForVerdict(a.create("new"), http.StatusOK)
	a.must("delete", "new", "--wait", "1m")
}

func TestALeaseEndsWithoutSync(t *testing.T) {
	t.Parallel()
	a, b, leaked := newFleet(t, startEtcd(t), "--lease", "5s")
	kept := a.create("kept")
	b.waitForVerdict(kept, http.StatusOK)
	rig.Must(t, b.sync.Signal(syscall.SIGSTOP))
	a.must("delete", "leaked")
	b.wantVerdict(leaked, http.StatusServiceUnavailable)
	b.wantVerdict(kept, http.StatusServiceUnavailable)

	rig.Must(t, b.sync.Signal(syscall.SIGCONT))
	eventually(t, "b has caught up", func() bool {
		if b.verdict(leaked) == http.StatusOK {
			t.Fatal("b accepts the token after it thaws")
		}
		return regexp.MustCompile(`sequence +3\nlease +[0-5]\.\ds left`).MatchString(b.run("status").stdout)
	})
	b.waitForVerdict(kept, http.StatusOK)

	kill(b.sync)
	b.waitForVerdict(kept, http.StatusServiceUnavailable)
	b.must("fleet", "leave", "--force")
	b.wantVerdict(kept, http.StatusOK)
}

func TestAnEtcdThatIsNotThere(t *testing.T) {
	t.Parallel()
	h := newHost(t, "a")
	h.create("local")
	before := h.text()
	nowhere, err := etcdrig.FreeAddress()
	rig.Must(t, err)
	h.want(3, "connection refused", "fleet", "init", "--etcd", "http://"+nowhere)
	h.want(3, "holds no fleet under /typo", "fleet", "join", "--etcd", startEtcd(t).URLs(), "--etcd-prefix", "/typo", "--discard-local")
	if h.text() != before {
		t.Error("the store has changed")
	}
	h.must("delete", "local")
}

func TestAFullEtcd(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t, "--quota-backend-bytes=4000000")
	a, b, leaked := newFleet(t, etcd)
	before := b.text()
	client, err := etcd.Client()
	rig.Must(t, err)
	defer client.Close()
	eventually(t, "etcd is full", func() bool {
		_, err := client.Put(t.Context(), "ballast", strings.Repeat("x", 200_000))
		return err != nil
	})
	a.want(3, "is full", "delete", "leaked")
	a.want(0, "is full", "fleet", "status")
	if b.wantVerdict(leaked, http.StatusOK); b.text() != before {
		t.Error("the mirror has changed")
	}
}

func TestARestoredEtcd(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	a, b, leaked := newFleet(t, etcd)
	kept, member := a.create("kept"), etcd[0]
	whileStopped := func(f func()) {
		member.Kill()
		f()
		rig.Must(t, member.Start())
		rig.Must(t, etcd.WaitReady())
	}
	whileStopped(func() { rig.Must(t, exec.Command("cp", "-a", member.DataDir, member.DataDir+".backup").Run()) })
	a.must("delete", "leaked", "--wait", "1m")
	before := b.text()
	whileStopped(func() {
		rig.Must(t, os.RemoveAll(member.DataDir))
		rig.Must(t, os.Rename(member.DataDir+".backup", member.DataDir))
	})
	b.waitForLog("restored from a snapshot")
	a.want(3, "restored from a snapshot", "create", "new")
	if b.wantVerdict(leaked, http.StatusUnauthorized); b.text() != before {
		t.Error("the mirror was rolled back")
	}

	// The manual's way out, with both syncs left running.
	a.want(1, "holds a fleet under /tokend already", "fleet", "init", "--etcd", etcd.URLs(), "--host", "a")
	a.must("fleet", "init", "--etcd", etcd.URLs(), "--host", "a", "--etcd-prefix", "/tokend/2")
	b.must("fleet", "join", "--etcd", etcd.URLs(), "--host", "b", "--etcd-prefix", "/tokend/2")
	b.wantVerdict(kept, http.StatusOK)
	a.must("delete", "kept", "--wait", "1m")
	b.wantVerdict(kept, http.StatusUnauthorized)
	b.wantVerdict(leaked, http.StatusUnauthorized)
}
