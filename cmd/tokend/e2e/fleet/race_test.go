//go:build integration

package fleet

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

func TestTwoHostsCreateOneID(t *testing.T) {
	t.Parallel()
	a, b, _ := newFleet(t, startEtcd(t))
	for n := range 20 {
		id := fmt.Sprint("contested-", n)
		var outcomes [2]rig.Outcome
		var both sync.WaitGroup
		for i, h := range []*host{a, b} {
			both.Go(func() { outcomes[i] = h.run("create", id, "--scheme", "sha256") })
		}
		both.Wait()
		winner, loser := outcomes[0], outcomes[1]
		if winner.Code != 0 {
			winner, loser = loser, winner
		}
		if winner.Code != 0 || loser.Code != 1 || loser.Stdout != "" {
			t.Fatalf("want one token and one refusal, got %+v", outcomes)
		}
		a.waitForVerdict(winner.Stdout, http.StatusOK)
		b.waitForVerdict(winner.Stdout, http.StatusOK)
	}
}

func TestALargeRevocationBesideABusyApplication(t *testing.T) {
	t.Parallel()
	etcd, h := startEtcd(t), newHost(t, "a")
	ids, issuer := h.createMany(4000), h.create("issuer", "--issue-prefix", "cust-")
	h.create("cust-1")
	h.enter("init", etcd.URLs())
	h.startAdmin(issuer, "0s")
	defer h.keepPatching(issuer, "cust-1")()

	h.Must(append([]string{"delete", "--wait", "1m"}, ids[:3100]...)...)
	h.Want(1, "no such id", "show", ids[3099])
	client := connect(t, etcd)
	first, err := client.Get(t.Context(), "/tokend/data/log/", clientv3.WithFirstKey()...)
	rig.Must(t, err)
	rewritten, err := client.Get(t.Context(), "/tokend/data/t/", clientv3.WithPrefix(), clientv3.WithMinModRev(first.Kvs[0].ModRevision))
	if rig.Must(t, err); len(rewritten.Kvs) != 1 {
		t.Errorf("%d tokens were written again, want only the application's", len(rewritten.Kvs))
	}
}

func TestALargeImportIsAllOrNothing(t *testing.T) {
	t.Parallel()
	const size = 100_000
	key := func(n int) string { return fmt.Sprintf("imported-key-%020d", n) }
	table := []byte("id,sha256\n")
	for n := range size {
		table = fmt.Appendf(table, "customer-%d,%x\n", n, sha256.Sum256([]byte(key(n))))
	}
	file := filepath.Join(t.TempDir(), "keys.csv")
	rig.Must(t, os.WriteFile(file, table, 0o600))
	etcd := startEtcd(t)
	client := connect(t, etcd)
	storedKeys := func() int {
		response, err := client.Get(t.Context(), "/tokend/data/t/", clientv3.WithPrefix(), clientv3.WithCountOnly())
		rig.Must(t, err)
		return int(response.Count)
	}
	a, b, leaked := newFleet(t, etcd)
	a.create("other")
	wantTokens := func(want int) {
		t.Helper()
		b.Must("fleet", "status", "--wait", "2m")
		for _, h := range []*host{a, b} {
			mirror, err := shadow.Read(h.File)
			if rig.Must(t, err); mirror.Len() != want {
				t.Fatalf("%s has %d tokens, want %d", h.name, mirror.Len(), want)
			}
		}
	}
	// The import is frozen as soon as etcd has stored a part of it.
	startImport := func() *rig.Process {
		staging := client.Watch(t.Context(), "/tokend/data/t/", clientv3.WithPrefix(), clientv3.WithFilterDelete(), clientv3.WithCreatedNotify())
		<-staging
		p, err := rig.Start(a.Command("import", "--from", "csv", file, "--wait", "2m"), filepath.Join(a.Dir, "import.log"))
		rig.Must(t, err)
		t.Cleanup(func() { kill(p) })
		<-staging
		rig.Must(t, p.Signal(syscall.SIGSTOP))
		return p
	}

	kill(startImport())
	if n := storedKeys(); n < 1000 || n >= size {
		t.Fatalf("the import was killed with %d keys in etcd, and so not midway", n)
	}
	wantTokens(2)
	b.Must("delete", "other", "--wait", "1m")
	if n := storedKeys(); n != 1 {
		t.Errorf("after the next edit, etcd holds %d keys for one token", n)
	}

	importing := startImport()
	b.Must("delete", "leaked", "--wait", "1m")
	wantTokens(0)
	rig.Must(t, importing.Signal(syscall.SIGCONT))
	if err := importing.Wait(); err != nil {
		t.Fatal(err, importing.Log()[max(0, len(importing.Log())-1000):])
	}
	wantTokens(size)
	for _, h := range []*host{a, b} {
		h.WantVerdict(leaked, http.StatusUnauthorized)
		h.WantVerdict(key(size-1), http.StatusOK)
	}
	b.Must("delete", "customer-0", "--wait", "1m")
	a.WantVerdict(key(0), http.StatusUnauthorized)
	if n := storedKeys(); n != size-1 {
		t.Errorf("etcd holds %d keys, want %d", n, size-1)
	}
}
