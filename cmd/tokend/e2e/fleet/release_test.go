//go:build integration

package fleet

import (
	"crypto/sha512"
	"fmt"
	"net/http"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func TestAFleetWithAHostOfTheLatestRelease(t *testing.T) {
	t.Parallel()
	release, err := rig.BuildRelease(t.TempDir())
	rig.Must(t, err)
	etcd, current, old := startEtcd(t), newHost(t, "current"), newHost(t, "old")
	use := func(binary string) {
		kill(old.daemon)
		kill(old.sync)
		old.Host = old.With(binary)
		old.startDaemon()
	}
	use(release)
	const wait = "--wait=1m"
	first, second, kept := old.create("first"), old.create("second"), old.create("kept")
	ids := old.createMany(4000)
	old.enter("init", etcd.URLs())
	current.enter("join", etcd.URLs())
	current.Must("delete", "first", wait)
	old.WantVerdict(first, http.StatusUnauthorized)
	old.Must("delete", "second", wait)
	current.WantVerdict(second, http.StatusUnauthorized)
	if current.Must(append([]string{"delete", wait}, ids...)...); current.text() != old.text() {
		t.Error("the mirrors differ after a large revocation")
	}

	digests := current.WriteFile("digests.csv", fmt.Sprintf("id,sha512\nshop,%x\n", sha512.Sum512([]byte("a key"))))
	newFeatures := [][]string{
		{"owner", "set", "acme"},
		{"create", "metered", "--quota", "10/d"},
		{"set", "kept", "--quota", "10/d"},
		{"import", "--from", "csv", digests},
	}
	for _, args := range newFeatures {
		current.Want(1, "upgrade old first", args...)
	}
	current.restartDaemon()
	current.Want(0, "not reported their latest use: old", "usage")
	// This leaves an entry for the prefix, which the old host does not know either.
	issuer := current.create("issuer", "--issue-prefix", "cust-")
	current.create("cust-1")
	current.Must("delete", "issuer", wait)
	old.WantVerdict(issuer, http.StatusUnauthorized)
	old.Must("delete", "cust-1", wait)

	// The old host cannot edit a closed fleet, and can join the new one.
	current.Must("fleet", "init", "--etcd", etcd.URLs(), "--host", "current", "--etcd-prefix", "/tokend/2")
	old.Want(3, "did not write", "delete", "kept")
	current.Want(1, "upgrade old first", newFeatures[0]...)
	old.Must("fleet", "join", "--etcd", etcd.URLs(), "--host", "old", "--etcd-prefix", "/tokend/2")
	old.WantVerdict(kept, http.StatusOK)
	old.Must("disable", "kept", wait)
	current.WantVerdict(kept, http.StatusUnauthorized)

	use(current.Binary)
	old.startSync()
	rig.Eventually(t, "the upgrade is registered", func() bool { return current.run(newFeatures[0]...).Code == 0 })
	for _, args := range newFeatures[1:] {
		current.Must(args...)
	}
}
