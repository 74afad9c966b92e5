//go:build integration

package fleet

import (
	"errors"
	"net/http"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// One `tokend admin` runs from before its host joins until after it has left.
func TestTheManagementAPIEditsTheFleet(t *testing.T) {
	t.Parallel()
	ctx, etcd := t.Context(), startEtcd(t)
	a, b := newHost(t, "a"), newHost(t, "b")
	issuer := a.create("issuer", "--issue-prefix", "cust-")
	start := func(name, wait string) *client.Admin {
		socket := filepath.Join(a.Dir, name+".sock")
		p, err := rig.Start(a.Command("admin", "--admin-socket", socket, "--wait", wait), filepath.Join(a.Dir, name+".log"))
		rig.Must(t, err)
		t.Cleanup(func() { kill(p) })
		rig.Must(t, p.WaitListening("unix", socket))
		return client.NewAdmin(client.New(socket), issuer)
	}
	admin, hasty := start("admin", "1m"), start("hasty", "0s")
	early, err := admin.Create(ctx, "cust-early", client.TokenFields{})
	rig.Must(t, err)
	a.enter("init", etcd.URLs())
	b.enter("join", etcd.URLs())
	b.WantVerdict(early.Secret, http.StatusOK)
	rig.Must(t, admin.Delete(ctx, "cust-early"))
	b.WantVerdict(early.Secret, http.StatusUnauthorized)

	var callers sync.WaitGroup
	for range 20 {
		callers.Go(func() {
			issued, err := admin.Create(ctx, "", client.TokenFields{})
			if err == nil {
				err = admin.Delete(ctx, issued.ID)
			}
			if status := b.Verdict(issued.Secret); err != nil || status != http.StatusUnauthorized {
				t.Errorf("after a delete, b answers %d: %v", status, err)
			}
		})
	}
	callers.Wait()

	kill(b.sync)
	late, err := admin.Create(ctx, "cust-late", client.TokenFields{})
	if rig.Must(t, err); !slices.Contains(late.Unconfirmed, "b") {
		t.Errorf("the unconfirmed hosts are %q, want b", late.Unconfirmed)
	}
	for _, attempt := range []string{"delete", "rerun"} {
		err := hasty.Delete(ctx, "cust-late")
		if u, ok := errors.AsType[*client.UnconfirmedError](err); !ok || !slices.Contains(u.Hosts, "b") {
			t.Errorf("%s: got %v, want b unconfirmed", attempt, err)
		}
	}

	a.Must("fleet", "leave")
	local, err := admin.Create(ctx, "cust-local", client.TokenFields{})
	rig.Must(t, err)
	a.WantVerdict(local.Secret, http.StatusOK)
	b.startSync()
	b.Must("fleet", "status", "--wait", "1m")
	b.WantVerdict(local.Secret, http.StatusUnauthorized)
}
