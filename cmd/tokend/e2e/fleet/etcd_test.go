//go:build integration

package fleet

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/cmd/tokend/e2e/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func connect(t *testing.T, etcd etcdrig.Cluster) *clientv3.Client {
	client, err := etcd.Client()
	rig.Must(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

// requirePassword makes etcd want a password, and gives the user "ops" the
// fleet's keys. It returns the file with that user's password, and a client of root.
func requirePassword(t *testing.T, etcd etcdrig.Cluster, h *host) (passwordFile string, root *clientv3.Client) {
	ctx, client := t.Context(), connect(t, etcd)
	must := func(_ any, err error) { t.Helper(); rig.Must(t, err) }
	for _, user := range []string{"root", "ops"} {
		must(client.UserAdd(ctx, user, "the password of "+user))
		must(client.RoleAdd(ctx, user))
		must(client.UserGrantRole(ctx, user, user))
	}
	must(client.RoleGrantPermission(ctx, "ops", "/tokend/", "/tokend0", clientv3.PermissionType(clientv3.PermReadWrite)))
	must(client.AuthEnable(ctx))
	root, err := clientv3.New(clientv3.Config{
		Endpoints: client.Endpoints(), Username: "root", Password: "the password of root", Logger: client.GetLogger(),
	})
	rig.Must(t, err)
	t.Cleanup(func() { root.Close() })
	passwordFile = h.WriteFile("password", "\ufeffthe password of ops\r\n") // as Notepad saves it
	rig.Must(t, os.Chmod(passwordFile, 0o600))
	return passwordFile, root
}

// createMany returns the ids of new tokens.
func (h *host) createMany(n int) (ids []string) {
	table := "id,token\n"
	for i := range n {
		ids = append(ids, fmt.Sprint("token-", i))
		table += fmt.Sprintf("%s,imported-key-%020d\n", ids[i], i)
	}
	h.Must("import", "--from", "csv", h.WriteFile("keys.csv", table))
	return ids
}

func TestAnEtcdThatWantsAPassword(t *testing.T) {
	t.Parallel()
	etcd, h := startEtcd(t, "--bcrypt-cost=4"), newHost(t, "ops")
	file, root := requirePassword(t, etcd, h)
	ids := h.createMany(12)
	init := func(flags ...string) []string {
		return append([]string{"fleet", "init", "--etcd", etcd.URLs(), "--etcd-user", "ops"}, flags...)
	}
	h.Want(3, "wants a user and password", "fleet", "init", "--etcd", etcd.URLs())
	h.Want(2, "go together", init()...)
	wrong := h.WriteFile("wrong", "wrong")
	rig.Must(t, os.Chmod(wrong, 0o644))
	h.Want(3, "the daemon could read etcd's password", init("--etcd-password-file", wrong)...)
	rig.Must(t, os.Chmod(wrong, 0o600))
	h.Want(3, "invalid user ID or password", init("--etcd-password-file", wrong)...)
	h.Want(3, "does not let this host's user", init("--etcd-password-file", file, "--etcd-prefix", "/other")...)
	h.enter("init", etcd.URLs(), "--etcd-user", "ops", "--etcd-password-file", file)
	if settings, err := os.ReadFile(h.File + ".fleet"); err != nil || strings.Contains(string(settings), "password of") {
		t.Errorf("the settings hold the password, or are missing: %v", err)
	}

	// A request fails if roles change between etcd's check of it and its turn.
	ctx, stop := context.WithCancel(t.Context())
	var changing sync.WaitGroup
	defer changing.Wait()
	defer stop()
	changing.Go(func() {
		for n := 0; n < 2000 && ctx.Err() == nil; n++ {
			_, _ = root.RoleAdd(ctx, fmt.Sprint("role-", n)) // it fails when the test ends
		}
	})
	for _, id := range ids[1:] {
		h.Must("delete", id, "--wait", "1m")
	}
	stop()

	// A new password ends the sessions of the old one, and sync reads it from the same file.
	_, err := root.UserChangePassword(t.Context(), "ops", "another")
	rig.Must(t, err)
	rig.Must(t, os.WriteFile(file, []byte("another\n"), 0o600))
	h.Must("delete", ids[0], "--wait", "1m")
}

func TestALearnerOrADeadMemberAmongTheEndpoints(t *testing.T) {
	t.Parallel()
	etcd, a, b := startEtcd(t), newHost(t, "a"), newHost(t, "b")
	learner, err := etcd.AddLearner(t.Context())
	rig.Must(t, err)
	t.Cleanup(learner.Kill)
	dead, err := etcdrig.FreeAddress()
	rig.Must(t, err)
	urls := "http://" + learner.Address + "," + etcd.URLs()
	ids, kept := a.createMany(10), a.create("kept")

	a.enter("init", urls, "--etcd-prefix", "/unleased")
	for _, id := range ids {
		a.Must("delete", id, "--wait", "1m")
	}

	// A version that is unknown gets no lease, but a host can join while a member is down.
	a.Want(3, "a lease needs", "fleet", "init", "--etcd", urls+",http://"+dead, "--lease", "5s")
	a.Must("fleet", "init", "--etcd", etcd.URLs(), "--host", "a", "--lease", "1m")
	b.Want(0, "cannot check the version", "fleet", "join", "--etcd", urls+",http://"+dead, "--host", "b")
	b.WantVerdict(kept, http.StatusOK)
}
