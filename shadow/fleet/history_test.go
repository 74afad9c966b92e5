//go:build integration

package fleet

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/leasefile"
)

// backUp returns a function that puts the fleet's keys back as they are now.
func (h *host) backUp() (restore func()) {
	saved, err := h.client.Get(h.t.Context(), h.config.Prefix, clientv3.WithPrefix())
	must(h.t, err)
	return func() {
		h.wipe()
		for _, kv := range saved.Kvs {
			_, err := h.client.Put(h.t.Context(), string(kv.Key), string(kv.Value))
			must(h.t, err)
		}
	}
}

func (h *host) wipe() {
	_, err := h.client.Delete(h.t.Context(), h.config.Prefix, clientv3.WithPrefix())
	must(h.t, err)
}

// mustKeepItsFile checks that sync, an edit and leaving all fail with that
// error, and that neither the mirror nor the lease is written.
func (h *host) mustKeepItsFile(text string) {
	h.t.Helper()
	before := h.text()
	must(h.t, leasefile.Remove(h.file))
	for range 2 {
		if err := h.step(h.t.Context()); !errors.Is(err, errRetired) {
			wantError(h.t, err, text)
		}
		h.restart()
	}
	wantError(h.t, h.edit(briefly, add("new")), text)
	wantError(h.t, Leave(h.t.Context(), h.file, LeaveOptions{}), text)
	if h.text() != before || h.accepts("kept") {
		h.t.Fatal("the mirror was changed, or the lease renewed")
	}
}

func TestARestoredEtcdRollsNoHostBack(t *testing.T) {
	a, b := newFleet(t, MinLease)
	lagging := a.joinedBy("lagging")
	restore := b.backUp()
	a.put(revoke)
	must(t, b.step(t.Context()))
	restore()
	b.mustKeepItsFile("behind this host's 2")
	wantError(t, b.join(JoinOptions{}), "restored")

	// A host that missed the revocation edits, until etcd is level and then ahead.
	for _, id := range []string{"level", "ahead"} {
		wantError(t, lagging.edit(briefly, add(id)), "not confirmed")
		b.mustKeepItsFile("another edit number 2")
	}
}

func TestAnEmptyOrForeignEtcdEmptiesNoHost(t *testing.T) {
	_, b := newFleet(t, MinLease)
	b.wipe()
	b.mustKeepItsFile("holds no fleet")
	if n := b.countKeys(b.config.Prefix); n != 0 {
		t.Errorf("%d keys were written where there is no fleet", n)
	}

	other := newHost(t, b.config.Prefix, "other")
	must(t, shadow.EditOrCreate(t.Context(), other.file, add("foreign")))
	_, err := Init(t.Context(), other.file, other.config, InitOptions{})
	must(t, err)
	b.mustKeepItsFile("another fleet")
	must(t, other.backend(briefly).Wait(t.Context())) // it does not wait for b
}

func TestEntriesThatTokendDidNotWriteAreRefused(t *testing.T) {
	a, b := newFleet(t, MinLease)
	a.put(add("extra"))
	v, err := b.observe(t.Context(), "", state{})
	must(t, err)
	_, err = b.client.Put(t.Context(), b.entries(v.Generation)+"extra", "{}")
	must(t, err)
	b.mustKeepItsFile("do not match their digest")
}

func TestSyncRepairsItsMirror(t *testing.T) {
	a, b := newFleet(t, 0)
	old := b.text()
	a.put(revoke)
	must(t, b.step(t.Context()))
	good := b.text()
	for name, damage := range map[string]func(){
		"old":       func() { b.putBack(old) },
		"missing":   func() { must(t, os.Remove(b.file)) },
		"cut":       func() { b.putBack(good[:len(good)/2]) },
		"version 1": func() { b.putBack(`{"version": 1, "tokens": {}}`) },
		"edited":    func() { b.putBack(strings.Replace(good, `"kept"`, `"mine"`, 1)) },
	} {
		for _, restart := range []bool{false, true} {
			if damage(); restart {
				b.restart()
			}
			if must(t, b.step(t.Context())); b.text() != good {
				t.Errorf("%s, restart %v: the mirror is\n%s", name, restart, b.text())
			}
		}
	}
}

func TestAHostCatchesUpFromBeyondTheLog(t *testing.T) {
	a, b := newFleet(t, 0)
	a.put(revoke)
	a.put(add("new"))
	_, err := b.client.Delete(t.Context(), b.log(1), clientv3.WithRange(b.log(3)))
	must(t, err)
	if must(t, b.step(t.Context())); a.text() != b.text() {
		t.Errorf("the mirrors differ:\n%s\n%s", a.text(), b.text())
	}
}

func TestTheLogIsPruned(t *testing.T) {
	a, b := newFleet(t, 0)
	v, err := b.observe(t.Context(), "", state{})
	must(t, err)
	v.Sequence = logLength
	_, err = b.client.Put(t.Context(), b.head(), encode(v.head))
	must(t, err)
	a.put(revoke)
	if b.countKeys(b.log(1)) != 0 || b.countKeys(b.log(logLength+1)) != 1 {
		t.Error("the oldest record is still there, or the newest is not")
	}
}

// compacted is set once the etcd that all tests share has been compacted.
var compacted bool

// This test is not parallel, since a compaction would disturb the others.
func TestACompactionDuringARead(t *testing.T) {
	h := newHost(t, "/"+randomID(), "a")
	must(t, shadow.EditOrCreate(t.Context(), h.file, add("kept")))
	_, err := Init(t.Context(), h.file, h.config, InitOptions{})
	must(t, err)
	must(t, os.Remove(h.file))
	backend, c := h.interceptedBackend()
	if warnings := c.checkCompaction(t.Context(), uncompactedLimit); !compacted && len(warnings) != 1 {
		t.Errorf("before any compaction, the warnings are %q", warnings)
	}
	c.interceptOnce(t, func(r request) bool { return r.touches("/data/t/") }, func(send func() error) error {
		put, err := c.client.Put(t.Context(), "elsewhere", "")
		must(t, err)
		_, err = c.client.Compact(t.Context(), put.Header.Revision)
		must(t, err)
		compacted = true
		return send()
	})
	entries, err := backend.Read(t.Context())
	must(t, err)
	if warnings := c.checkCompaction(t.Context(), uncompactedLimit); entries.Len() != 1 || warnings != nil {
		t.Errorf("got %d tokens and the warnings %q", entries.Len(), warnings)
	}
}

func TestTheKeysOfVersion1AreRead(t *testing.T) {
	t.Parallel()
	h := newHost(t, "/"+randomID(), "new")
	c, err := dial(h.config)
	must(t, err)
	defer c.close()
	sample, err := os.ReadFile("testdata/version1.keys")
	must(t, err)
	for line := range strings.Lines(string(sample)) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		_, err := c.client.Put(t.Context(), h.config.Prefix+key, value)
		must(t, err)
	}
	must(t, h.join(JoinOptions{}))
	status, err := h.backend(0).Status(t.Context())
	must(t, err)
	if want := []HostStatus{{"new", 2}, {"web1", 1}}; !slices.Equal(status.Hosts, want) || status.Lease != time.Hour || !h.accepts("ci") {
		t.Errorf("got %+v, and the mirror\n%s", status, h.text())
	}
}

func TestAnyMirrorStartsANewFleet(t *testing.T) {
	a, b := newFleet(t, MinLease)
	lagging := a.joinedBy("lagging")
	a.put(revoke)
	must(t, b.step(t.Context()))
	_, err := b.client.Delete(t.Context(), b.head()) // the hosts' keys and the log stay behind
	must(t, err)

	_, err = Init(t.Context(), b.file, b.config, InitOptions{})
	must(t, err)
	wantError(t, lagging.join(JoinOptions{}), `such as "leaked"`)
	must(t, lagging.join(JoinOptions{DiscardLocal: true}))
	lagging.mustRefuse()
	status, err := b.backend(0).Status(t.Context())
	must(t, err)
	if want := []HostStatus{{"b", 1}, {"lagging", 1}}; !slices.Equal(status.Hosts, want) || !lagging.accepts("kept") {
		t.Errorf("the hosts are %v, want %v; or the old lease still applies", status.Hosts, want)
	}
}
