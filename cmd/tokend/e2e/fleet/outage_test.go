//go:build integration

package fleet

import (
	"net/http"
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
	client := connect(t, etcd)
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
	kept := a.create("kept")
	restore, err := etcd.BackUp()
	rig.Must(t, err)
	a.Must("delete", "leaked", "--wait", "1m")
	before := b.text()
	rig.Must(t, restore())
	b.waitForLog("restored from a snapshot")
	a.Want(3, "restored from a snapshot", "create", "new")
	if b.WantVerdict(leaked, http.StatusUnauthorized); b.text() != before {
		t.Error("the mirror was rolled back")
	}

	newcomer := newHost(t, "newcomer")
	newcomer.Want(3, "has lost edit number 3, which the host", "fleet", "join", "--etcd", etcd.URLs())
	newcomer.WantVerdict(leaked, http.StatusServiceUnavailable)

	// The manual's way out, with both syncs left running.
	a.Want(1, "holds a fleet under /tokend already", "fleet", "init", "--etcd", etcd.URLs(), "--host", "a")
	a.Must("fleet", "init", "--etcd", etcd.URLs(), "--host", "a", "--etcd-prefix", "/tokend/2")
	b.Must("fleet", "join", "--etcd", etcd.URLs(), "--host", "b", "--etcd-prefix", "/tokend/2")
	b.WantVerdict(kept, http.StatusOK)
	a.Must("delete", "kept", "--wait", "1m")
	b.WantVerdict(kept, http.StatusUnauthorized)
	b.WantVerdict(leaked, http.StatusUnauthorized)
}

func TestChangingTheLease(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	a, b, leaked := newFleet(t, etcd)
	enter := func(verb string, h *host, flags ...string) []string {
		return append([]string{"fleet", verb, "--etcd", etcd.URLs(), "--host", h.name, "--etcd-prefix", "/tokend/2"}, flags...)
	}
	a.Must(enter("init", a, "--lease", "1m")...)
	b.Want(3, `was closed when "a" started a new one under "/tokend/2"`, "delete", "leaked")
	if status := a.Must("fleet", "status"); !regexp.MustCompile(`\nb +0 +expected`).MatchString(status) {
		t.Errorf("the status does not expect b:\n%s", status)
	}
	a.Want(4, "not confirmed", "delete", "leaked", "--wait", "100ms")
	b.Must(enter("join", b)...)
	b.WantVerdict(leaked, http.StatusUnauthorized)
}

func TestMovingToAnotherEtcdFromAnOlderMirror(t *testing.T) {
	t.Parallel()
	lost, etcd := startEtcd(t), startEtcd(t)
	a, b, leaked := newFleet(t, lost)
	kill(a.sync)
	b.Want(4, "not confirmed", "delete", "leaked", "--wait", "0s")
	b.waitForVerdict(leaked, http.StatusUnauthorized)
	lost.Kill()
	enter := func(verb string, h *host, flags ...string) []string {
		return append([]string{"fleet", verb, "--etcd", etcd.URLs(), "--host", h.name}, flags...)
	}
	a.Want(0, "the old fleet is not closed", enter("init", a, "--force")...)
	b.Want(1, "lacks this host's edit number 2", enter("join", b, "--discard-local")...)
	b.Want(1, "run this with --force", enter("init", b, "--etcd-prefix", "/tokend/2")...)
	b.WantVerdict(leaked, http.StatusUnauthorized)
}

func TestALeaseEndsInAnotherTimeNamespace(t *testing.T) {
	t.Parallel()
	inThePast := []string{"unshare", "--user", "--map-root-user", "--time", "--boottime=-20"}
	if out, err := exec.Command(inThePast[0], append(inThePast[1:], "true")...).CombinedOutput(); err != nil {
		t.Skipf("cannot make a time namespace: %v: %s", err, out)
	}
	h := newHost(t, "a")
	leaked := h.create("leaked")
	h.enter("init", startEtcd(t).URLs(), "--lease", "5s")
	kill(h.daemon)
	serve := exec.Command(inThePast[0], append(inThePast[1:], h.Binary, "serve")...)
	serve.Env = h.Command().Env
	h.StartListening("serve-in-the-past", serve, "unix", h.Socket)
	h.waitForVerdict(leaked, http.StatusOK)
	kill(h.sync)
	h.Must("delete", "leaked")
	h.WantVerdict(leaked, http.StatusServiceUnavailable)
}
