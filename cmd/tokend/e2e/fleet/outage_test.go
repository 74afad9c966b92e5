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

	"github.com/tokend/tokend/cmd/tokend/e2e/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func TestAnOutageWithoutALease(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	a, b, leaked := newFleet(t, etcd)
	before := a.text()
	etcd.Kill()
	a.Want(3, "cannot reach etcd at "+etcd.URLs(), "delete", "leaked")
	b.waitForLog("connection refused")
	kill(b.daemon)
	b.startDaemon()
	for _, h := range []*host{a, b} {
		if h.WantVerdict(leaked, http.StatusOK); h.text() != before {
			t.Errorf("the mirror of %s has changed", h.name)
		}
	}

	b.Want(0, "repeat there whatever you revoke here", "fleet", "leave", "--force")
	b.Must("delete", "leaked")
	b.WantVerdict(leaked, http.StatusUnauthorized)

	// The fleet goes on naming the host that left, and the same sync serves it when it is back.
	rig.Must(t, etcd[0].Start())
	rig.Must(t, etcd.WaitReady())
	a.Want(4, "b", "delete", "leaked", "--wait", "1s")
	b.WantVerdict(leaked, http.StatusUnauthorized)
	b.Must("fleet", "join", "--etcd", etcd.URLs(), "--host", "b")
	b.waitForVerdict(a.create("new"), http.StatusOK)
	a.Must("delete", "new", "--wait", "1m")
}

func TestALeaseEndsWithoutSync(t *testing.T) {
	t.Parallel()
	a, b, leaked := newFleet(t, startEtcd(t), "--lease", "5s")
	kept := a.create("kept")
	b.waitForVerdict(kept, http.StatusOK)
	rig.Must(t, b.sync.Signal(syscall.SIGSTOP))
	a.Must("delete", "leaked")
	b.WantVerdict(leaked, http.StatusServiceUnavailable)
	b.WantVerdict(kept, http.StatusServiceUnavailable)

	rig.Must(t, b.sync.Signal(syscall.SIGCONT))
	rig.Eventually(t, "b has caught up", func() bool {
		if b.Verdict(leaked) == http.StatusOK {
			t.Fatal("b accepts the token after it thaws")
		}
		return regexp.MustCompile(`sequence +3\nlease +[0-5]\.\ds left`).MatchString(b.run("status").Stdout)
	})
	b.waitForVerdict(kept, http.StatusOK)

	kill(b.sync)
	b.waitForVerdict(kept, http.StatusServiceUnavailable)
	b.Must("fleet", "leave", "--force")
	b.WantVerdict(kept, http.StatusOK)
}

func TestAnEtcdThatIsNotThere(t *testing.T) {
	t.Parallel()
	h := newHost(t, "a")
	h.create("local")
	before := h.text()
	nowhere, err := etcdrig.FreeAddress()
	rig.Must(t, err)
	h.Want(3, "connection refused", "fleet", "init", "--etcd", "http://"+nowhere)
	h.Want(3, "holds no fleet under /typo", "fleet", "join", "--etcd", startEtcd(t).URLs(), "--etcd-prefix", "/typo", "--discard-local")
	if h.text() != before {
		t.Error("the store has changed")
	}
	h.Must("delete", "local")
}

func TestAFullEtcd(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t, "--quota-backend-bytes=4000000")
	a, b, leaked := newFleet(t, etcd)
	before := b.text()
	client, err := etcd.Client()
	rig.Must(t, err)
	defer client.Close()
	rig.Eventually(t, "etcd is full", func() bool {
		_, err := client.Put(t.Context(), "ballast", strings.Repeat("x", 200_000))
		return err != nil
	})
	a.Want(3, "is full", "delete", "leaked")
	a.Want(0, "is full", "fleet", "status")
	if b.WantVerdict(leaked, http.StatusOK); b.text() != before {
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
	a.Must("delete", "leaked", "--wait", "1m")
	before := b.text()
	whileStopped(func() {
		rig.Must(t, os.RemoveAll(member.DataDir))
		rig.Must(t, os.Rename(member.DataDir+".backup", member.DataDir))
	})
	b.waitForLog("restored from a snapshot")
	a.Want(3, "restored from a snapshot", "create", "new")
	if b.WantVerdict(leaked, http.StatusUnauthorized); b.text() != before {
		t.Error("the mirror was rolled back")
	}

	// The manual's way out, with both syncs left running.
	a.Want(1, "holds a fleet under /tokend already", "fleet", "init", "--etcd", etcd.URLs(), "--host", "a")
	a.Must("fleet", "init", "--etcd", etcd.URLs(), "--host", "a", "--etcd-prefix", "/tokend/2")
	b.Must("fleet", "join", "--etcd", etcd.URLs(), "--host", "b", "--etcd-prefix", "/tokend/2")
	b.WantVerdict(kept, http.StatusOK)
	a.Must("delete", "kept", "--wait", "1m")
	b.WantVerdict(kept, http.StatusUnauthorized)
	b.WantVerdict(leaked, http.StatusUnauthorized)
}
