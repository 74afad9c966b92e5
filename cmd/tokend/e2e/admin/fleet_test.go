//go:build integration

package admin

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func (h *host) startSync() *rig.Process {
	h.T.Helper()
	p, err := rig.Start(h.Command("sync"), filepath.Join(h.Dir, "sync.log"))
	rig.Must(h.T, err)
	h.T.Cleanup(func() { _ = p.Signal(syscall.SIGKILL); _ = p.Wait() }) // it may be frozen
	rig.Eventually(h.T, "the mirror", func() bool { return strings.Contains(p.Log(), "the mirror is current") })
	return p
}

func (h *host) wantVerdict(status int, token string) {
	h.T.Helper()
	if reply, err := h.Ask(rig.Request("GET /v1/auth?prefix=cust-", "Authorization: Bearer "+token)); err != nil || reply.Status != status {
		h.T.Fatalf("the daemon answers %d (%v), want %d", reply.Status, err, status)
	}
}

// The repeat reaches a host whose own copy of the history does not have the first request yet.
func TestARequestIsRepeatedOnAnotherHost(t *testing.T) {
	etcd, err := etcdrig.Start(t.TempDir(), 1, nil)
	rig.Must(t, err)
	t.Cleanup(etcd.Kill)
	a, ctx := newHost(t), t.Context()
	b := &host{Host: rig.NewHost(t), token: a.token}
	b.adminSocket = filepath.Join(b.Dir, "admin.sock")
	a.Must("fleet", "init", "--etcd", etcd.URLs(), "--host", "a")
	b.Must("fleet", "join", "--etcd", etcd.URLs(), "--host", "b")
	a.startSync()
	rig.Must(t, b.startSync().Signal(syscall.SIGSTOP))
	a.StartDaemon()

	var issued []client.IssuedToken
	for _, h := range []*host{a, b} {
		h.startAdmin("--wait", "0s")
	}
	for _, h := range []*host{a, b, a} {
		key, err := h.issuer().WithIdempotencyKey("order-1").Create(ctx, "", client.TokenFields{})
		rig.Must(t, err)
		if issued = append(issued, key); key.ID != issued[0].ID {
			t.Fatalf("the repeat has made %s beside %s", key.ID, issued[0].ID)
		}
	}
	rig.Eventually(t, "the last secret", func() bool { return a.Verdict(issued[2].Secret) == 403 }) // it needs a scope
	a.wantVerdict(200, issued[2].Secret)
	a.wantVerdict(401, issued[0].Secret)
	a.wantVerdict(401, issued[1].Secret)
}

func TestOnAFleet(t *testing.T) {
	etcd, err := etcdrig.Start(t.TempDir(), 1, nil)
	rig.Must(t, err)
	t.Cleanup(etcd.Kill)
	a, b, ctx := newHost(t), &host{Host: rig.NewHost(t)}, t.Context()
	a.startAdmin("--wait", "5s") // before the host joins, which it must follow
	a.Must("fleet", "init", "--etcd", etcd.URLs(), "--host", "a")
	b.Must("fleet", "join", "--etcd", etcd.URLs(), "--host", "b")
	syncA, syncB := a.startSync(), b.startSync()
	b.StartDaemon()
	issuer := a.issuer()
	wantStatus := func(status int, err error) {
		t.Helper()
		if refusal, ok := errors.AsType[*client.AdminError](err); !ok || refusal.Status != status {
			t.Fatalf("got %v, want status %d", err, status)
		}
	}

	first, err := issuer.Create(ctx, "cust-1", client.TokenFields{})
	rig.Must(t, err)
	rotated, err := issuer.Rotate(ctx, "cust-1", 0)
	rig.Must(t, err)
	b.wantVerdict(401, first.Secret)
	b.wantVerdict(200, rotated.Secret)

	rig.Must(t, syncB.Signal(syscall.SIGSTOP))
	second, err := issuer.Create(ctx, "cust-2", client.TokenFields{})
	if err != nil || !slices.Contains(second.Unconfirmed, "b") {
		t.Fatalf("while b is frozen, a create gives %v and the hosts %v", err, second.Unconfirmed)
	}
	for range 2 { // the second finds no such id, but b still accepts it
		err := issuer.Delete(ctx, "cust-1")
		if unconfirmed, ok := errors.AsType[*client.UnconfirmedError](err); !ok || !slices.Equal(unconfirmed.Hosts, []string{"b"}) {
			t.Fatalf("while b is frozen, a delete gives %v", err)
		}
		b.wantVerdict(200, rotated.Secret)
	}
	rig.Must(t, syncB.Signal(syscall.SIGCONT))
	wantStatus(404, issuer.Delete(ctx, "cust-1"))
	b.wantVerdict(401, rotated.Secret)
	b.wantVerdict(200, second.Secret)

	// The issuer is revoked in the fleet, while a's own mirror still has it.
	rig.Must(t, syncA.Signal(syscall.SIGSTOP))
	if _, err := b.Run("", "delete", "shop", "--wait", "100ms"); err == nil || !strings.Contains(err.Error(), "exit status 4") {
		t.Fatalf("while a is frozen, a delete gives %v", err)
	}
	_, err = issuer.Rotate(ctx, "cust-2", 0)
	wantStatus(401, err)
	_, err = issuer.Get(ctx, "cust-2")
	wantStatus(401, err)

	etcd.Kill()
	_, err = issuer.Create(ctx, "cust-3", client.TokenFields{})
	wantStatus(503, err)
}
