//go:build integration

package fleet

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/cmd/tokend/e2e/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// TestNoStaleAcceptUnderFaults revokes tokens from three hosts while they and
// three etcd members suffer faults, and while an operator follows the manual's
// procedures. Whatever happens, no host may accept a token in a request that
// starts after its revocation has exited 0, the hosts together may not exceed a
// quota, and no request may be counted twice.
func TestNoStaleAcceptUnderFaults(t *testing.T) {
	rounds, seed := 1, uint64(1)
	if os.Getenv("TOKEND_PROOF") == "long" {
		rounds, seed = 15, rand.Uint64()
	}
	if text := os.Getenv("TOKEND_SEED"); text != "" {
		var err error
		seed, err = strconv.ParseUint(text, 10, 64)
		rig.Must(t, err)
	}
	t.Logf("TOKEND_SEED=%d", seed)
	for name, leased := range map[string]bool{"lease": true, "no lease": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, leased)
			ctx, stop := context.WithCancel(t.Context())
			var working sync.WaitGroup
			defer working.Wait()
			defer stop()
			for i, h := range w.hosts {
				working.Go(func() { w.keepRevoking(ctx, h, rand.New(rand.NewPCG(seed, uint64(i+1)))) })
				working.Go(func() { w.keepAsking(ctx, h) })
				working.Go(func() { w.meter.keepSpending(ctx, h) })
			}
			random := rand.New(rand.NewPCG(seed, 0))
			w.waitForRevocations()
			for round := 0; round < rounds && !t.Failed(); round++ {
				w.injectFaults(random)
				w.meter.pause() // a host that has left, or an etcd that is restored, spends a quota on its own
				w.followTheManual(random)
				w.meter.resume()
			}
			stop()
			working.Wait()
			w.checkRecovery()
		})
	}
}

// A world is three hosts and three members, each of which can be cut off.
type world struct {
	t         *testing.T
	leased    bool
	etcd      etcdrig.Cluster
	client    *clientv3.Client
	hosts     []*host
	hostCut   [3]atomic.Bool
	memberCut [3]atomic.Bool
	kept      string   // a token that is never revoked
	oldFiles  []string // the store as it once was, from version 1 and the first mirror on

	meter *meter

	issuer string       // of the token "cust-1"
	fleets int          // how many have been started
	moving atomic.Int64 // odd from the start of a new fleet until all hosts have joined it

	mu      sync.Mutex
	live    []liveToken // which every host has accepted, or would have
	revoked []string    // in the order in which they were confirmed
	exits   map[int]int // of the revoking commands
	answers map[int]int // to requests with a revoked token
}

type liveToken struct{ id, secret string }

func newWorld(t *testing.T, leased bool) *world {
	w := &world{t: t, leased: leased, exits: map[int]int{}, answers: map[int]int{}}
	// A member names its own advertised address in each request to another.
	var routes [3]atomic.Value
	next := 0
	var err error
	w.etcd, err = etcdrig.Start(t.TempDir(), 3, func(peerAddress string) string {
		to := next
		next++
		routes[to].Store(startProxy(t, peerAddress, func(greeting []byte) bool {
			for member := range routes {
				if w.memberCut[member].Load() && (member == to || bytes.Contains(greeting, []byte(routes[member].Load().(string)))) {
					return true
				}
			}
			return false
		}))
		return routes[to].Load().(string)
	})
	rig.Must(t, err)
	t.Cleanup(w.etcd.Kill)
	w.client, err = w.etcd.Client()
	rig.Must(t, err)
	t.Cleanup(func() { w.client.Close() })

	for i := range w.hostCut {
		h := newHost(t, fmt.Sprint("host", i))
		w.hosts = append(w.hosts, h)
		var urls []string
		for _, m := range w.etcd {
			urls = append(urls, "http://"+startProxy(t, m.Address, func([]byte) bool { return w.hostCut[i].Load() }))
		}
		if h.urls = strings.Join(urls, ","); i > 0 {
			h.enter("join", h.urls)
			continue
		}
		w.kept, w.issuer = h.create("kept"), h.create("issuer", "--issue-prefix", "cust-")
		h.create("cust-1")
		w.meter = newMeter(h)
		h.startAdmin(w.issuer, "0s")
		for n := range 20 {
			id := fmt.Sprint("first-", n)
			w.live = append(w.live, liveToken{id, h.create(id)})
		}
		w.oldFiles = []string{h.text()}
		h.enter("init", h.urls, w.leaseFlags()...)
		w.oldFiles = append(w.oldFiles, h.text())
	}
	return w
}

func (w *world) leaseFlags() []string {
	if w.leased {
		return []string{"--lease", "5s"}
	}
	return nil
}

// A fault breaks the host or member with that index, and returns a function that repairs it.
type fault func(i int) (repair func())

func (w *world) faults(random *rand.Rand) []fault {
	freeze := func(p *rig.Process) func() {
		rig.Must(w.t, p.Signal(syscall.SIGSTOP))
		return func() { rig.Must(w.t, p.Signal(syscall.SIGCONT)) }
	}
	cut := func(flag *atomic.Bool) func() {
		flag.Store(true)
		return func() { flag.Store(false) }
	}
	return []fault{
		func(i int) func() { kill(w.hosts[i].sync); return func() { w.hosts[i].startSync() } },
		func(i int) func() { return freeze(w.hosts[i].sync) },
		func(i int) func() { return cut(&w.hostCut[i]) },
		func(i int) func() { kill(w.hosts[i].daemon); w.hosts[i].startDaemon(); return func() {} },
		func(i int) func() { return freeze(w.hosts[i].daemon) },
		func(i int) func() { w.hosts[i].restartDaemon(); return func() {} },
		func(i int) func() { w.etcd[i].Kill(); return func() { rig.Must(w.t, w.etcd[i].Start()) } },
		func(i int) func() { return freeze(w.etcd[i].Process) },
		func(i int) func() { return cut(&w.memberCut[i]) },
		func(int) func() { w.compact(); return w.compact },
		func(i int) func() {
			if !w.leased { // only a lease protects against an old store
				return func() {}
			}
			w.oldFiles = append(w.oldFiles, w.hosts[i].text())
			w.putBack(w.hosts[i], w.oldFiles[0])
			w.putBack(w.hosts[i], w.oldFiles[1])
			another := w.oldFiles[random.IntN(len(w.oldFiles))]
			return func() { w.putBack(w.hosts[i], another) }
		},
	}
}

// putBack asks at once, since sync soon replaces the file.
func (w *world) putBack(h *host, old string) {
	rig.Must(w.t, h.Write(old))
	for _, secret := range w.confirmed() {
		w.ask(h, secret)
	}
}

func (w *world) compact() {
	ctx, cancel := context.WithTimeout(w.t.Context(), time.Second)
	defer cancel()
	if response, err := w.client.Get(ctx, "any"); err == nil {
		_, _ = w.client.Compact(ctx, response.Header.Revision) // another fault may have etcd down
	}
}

// injectFaults injects every fault once, three at a time, for less or more than a lease.
// After each three, revocations must get through again.
func (w *world) injectFaults(random *rand.Rand) {
	faults := w.faults(random)
	random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	for ; len(faults) > 0 && !w.t.Failed(); faults = faults[min(3, len(faults)):] {
		var repairs []func()
		for n, target := range random.Perm(3)[:min(3, len(faults))] { // each has its own, so none signals a process that another has killed
			repairs = append(repairs, faults[n](target))
			time.Sleep(time.Duration(random.IntN(1000)) * time.Millisecond)
		}
		for _, repair := range repairs {
			time.Sleep(time.Duration(random.IntN(4000)) * time.Millisecond)
			repair()
		}
		w.waitForRevocations()
	}
}

func (w *world) waitForRevocations() {
	enough := len(w.confirmed()) + 6
	rig.Eventually(w.t, "revocations are confirmed", func() bool { return len(w.confirmed()) >= enough || w.t.Failed() })
}

func (w *world) confirmed() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.revoked
}

// keepRevoking creates a token, revokes the oldest, and reruns that until it exits 0.
func (w *world) keepRevoking(ctx context.Context, h *host, random *rand.Rand) {
	for n := 0; ctx.Err() == nil; n++ {
		id := fmt.Sprint(h.name, "-", n)
		created := h.runAsMember("create", id, "--scheme", "sha256")
		if created.Code != 0 {
			if created.Code != 3 {
				w.t.Errorf("create: %+v", created)
			}
			continue
		}
		w.mu.Lock()
		victim := w.live[0]
		w.live = append(w.live[1:], liveToken{id, created.Stdout})
		w.mu.Unlock()

		verbs := [][]string{{"delete", "--missing-ok"}, {"disable"}, {"rotate", "--scheme", "sha256"}}
		args := append(verbs[random.IntN(len(verbs))], victim.id)
		if !w.leased || random.IntN(2) == 0 {
			args = append(args, "--wait", "1s")
		}
		for code := -1; code != 0 && ctx.Err() == nil; {
			moving := w.moving.Load()
			o := h.runAsMember(args...)
			w.mu.Lock()
			w.exits[o.Code]++
			if code = o.Code; code == 0 {
				w.revoked = append(w.revoked, victim.secret)
			}
			w.mu.Unlock()
			switch {
			case code == 0:
				for _, other := range w.hosts {
					w.ask(other, victim.secret)
				}
			case code == 4 && (args[len(args)-1] == "1s" || moving%2 == 1 || moving != w.moving.Load()):
			case code != 3:
				w.t.Errorf("%q: %+v", args, o)
				return
			}
		}
		time.Sleep(100 * time.Millisecond)
	}
}

// keepAsking sends h the token that was revoked last, and one of the others.
func (w *world) keepAsking(ctx context.Context, h *host) {
	for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		if revoked := w.confirmed(); len(revoked) > 0 {
			w.ask(h, revoked[len(revoked)-1])
			w.ask(h, revoked[rand.N(len(revoked))])
		}
	}
}

func (w *world) ask(h *host, revoked string) {
	if !h.member.TryRLock() {
		return
	}
	defer h.member.RUnlock()
	status := h.Verdict(revoked)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.answers[status]++; status == http.StatusOK && w.answers[status] == 1 {
		w.t.Errorf("%s accepted a token after its revocation had exited 0", h.name)
	}
}

func (w *world) waitForEqualMirrors() {
	a, b, c := w.hosts[0], w.hosts[1], w.hosts[2]
	rig.Eventually(w.t, "the mirrors are equal and current", func() bool {
		return a.run("fleet", "status", "--wait").Code == 0 && a.text() == b.text() && a.text() == c.text()
	})
}

// checkRecovery shows that the hosts were not simply refusing everything.
func (w *world) checkRecovery() {
	w.t.Logf("exit codes of revocations: %v; answers to revoked tokens: %v", w.exits, w.answers)
	if w.t.Failed() {
		return
	}
	w.waitForEqualMirrors()
	for _, h := range w.hosts {
		h.waitForVerdict(w.kept, http.StatusOK)
		for _, token := range w.live {
			h.waitForVerdict(token.secret, http.StatusOK)
		}
		for _, secret := range w.revoked {
			w.ask(h, secret)
		}
	}
	w.meter.check(w.hosts)
	if w.answers[http.StatusUnauthorized] == 0 || !w.leased && w.answers[http.StatusServiceUnavailable] > 0 {
		w.t.Error("no host refused a revoked token, or one without a lease was unavailable")
	}
}
