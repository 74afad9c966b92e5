//go:build integration

package fleet

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// followTheManual is the part of the fault test that runs the manual's
// procedures. After each, revocations must get through again.
func (w *world) followTheManual(random *rand.Rand) {
	stop := w.hosts[0].keepPatching(w.issuer, "cust-1")
	defer stop()
	w.waitForRevocations()
	w.startNewFleet(w.hosts[random.IntN(3)])
	stop()
	w.waitForRevocations()

	w.leaveAndJoin(w.hosts[random.IntN(3)])
	w.waitForRevocations()
	w.restoreEtcd()
	w.waitForRevocations()
}

// keepPatching has an issuer edit without pause. It returns once some edits are stored.
func (h *host) keepPatching(issuer, id string) (stop func()) {
	ctx, cancel := context.WithCancel(h.T.Context())
	var patching sync.WaitGroup
	var stored atomic.Int64
	for range 2 {
		patching.Go(func() {
			for ctx.Err() == nil {
				if status, _ := h.patch(issuer, id, rand.Int()); status/100 == 2 {
					stored.Add(1)
				}
			}
		})
	}
	rig.Eventually(h.T, "the issuer edits", func() bool { return stored.Load() > 10 })
	return func() { cancel(); patching.Wait() }
}

// runAsMember waits while the host is out of the fleet, where an edit would be its own.
func (h *host) runAsMember(args ...string) rig.Outcome {
	h.member.RLock()
	defer h.member.RUnlock()
	return h.run(args...)
}

func (w *world) prefix() string {
	if w.fleets == 0 {
		return "/tokend"
	}
	return fmt.Sprint("/tokend/", w.fleets)
}

// enter repeats "fleet init" or "fleet join" for as long as etcd is out of reach.
func (w *world) enter(h *host, verb string, flags ...string) {
	args := append([]string{"fleet", verb, "--etcd", h.urls, "--host", h.name, "--etcd-prefix", w.prefix()}, flags...)
	rig.Eventually(w.t, "fleet "+verb, func() bool {
		o := h.run(args...)
		if o.Code != 0 && o.Code != 3 {
			w.t.Fatalf("%q: %+v", args, o)
		}
		return o.Code == 0
	})
}

// startNewFleet has a revocation tried between one step and the next.
func (w *world) startNewFleet(first *host) {
	w.moving.Add(1)
	defer w.moving.Add(1)
	w.fleets++
	w.enter(first, "init", w.leaseFlags()...)
	for _, h := range w.hosts {
		if h != first {
			w.waitForAttempts()
			w.enter(h, "join")
		}
	}
}

func (w *world) waitForAttempts() {
	attempts := func() (n int) {
		w.mu.Lock()
		defer w.mu.Unlock()
		for _, count := range w.exits {
			n += count
		}
		return n
	}
	enough := attempts() + 1
	rig.Eventually(w.t, "a revocation is tried", func() bool { return attempts() >= enough || w.t.Failed() })
}

func (w *world) leaveAndJoin(h *host) {
	h.member.Lock()
	defer h.member.Unlock()
	h.Must("fleet", "leave")
	w.waitForRevocations()
	w.enter(h, "join", "--discard-local")
}

func (w *world) restoreEtcd() {
	restore, err := w.etcd.BackUp()
	rig.Must(w.t, err)
	w.waitForRevocations()
	func() {
		// An edit that has reached no host is lost with etcd, so none is under way at that moment.
		for _, h := range w.hosts {
			h.member.Lock()
			defer h.member.Unlock()
		}
		w.waitForEqualMirrors()
		rig.Must(w.t, restore())
	}()

	newcomer := newHost(w.t, "newcomer")
	rig.Eventually(w.t, "a host has said that it is ahead", func() bool {
		hosts, err := w.client.Get(w.t.Context(), w.prefix()+"/hosts/", clientv3.WithPrefix())
		return err == nil && slices.ContainsFunc(hosts.Kvs, func(kv *mvccpb.KeyValue) bool {
			return strings.Contains(string(kv.Value), `"ahead"`)
		})
	})
	newcomer.Want(3, "restored from a snapshot", "fleet", "join", "--etcd", w.etcd.URLs(), "--etcd-prefix", w.prefix())
	newcomer.WantVerdict(w.kept, http.StatusServiceUnavailable)
	w.startNewFleet(w.hosts[1])
}
