package proof

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/internal/rig"
	"github.com/tokend/tokend/shadow"
)

const soakCallers = 6

// A tenant is a token whose verdicts are certain, since it is not asked about
// while it is edited. The others are.
type tenant struct {
	sync.RWMutex
	id      string
	state   state
	earlier string // a secret that has ended
}

type soak struct {
	stage
	t       *testing.T
	daemon  *rig.Process
	tenants []*tenant

	requests, edits atomic.Int64
}

// TestSoak mixes every kind of request and edit, and pauses now and then to read
// what the daemon holds.
func TestSoak(t *testing.T) {
	t.Parallel()
	const phases = 12
	r, site := seeded(t), newSite(t)
	s := &soak{stage: stage{Site: site}, t: t, daemon: serve(t, site, site.Command("serve", "--cache-size", "12"))}
	for i := range 16 {
		tenant := &tenant{id: fmt.Sprint("first", i)}
		s.apply(tenant, edit{verb: "create", id: tenant.id, way: byRename, cost: cheap})
		s.tenants = append(s.tenants, tenant)
	}

	held := make(map[string][]float64)
	for range phases {
		end := time.Now().Add(quickOrLong(6*time.Second, 10*time.Minute) / phases)
		going := func() bool { return time.Now().Before(end) && !t.Failed() }
		var workers sync.WaitGroup
		for i := range soakCallers + 2 {
			r, work := fork(r), s.call
			if i >= soakCallers {
				work = s.change
			}
			workers.Go(func() {
				for going() {
					if err := work(r); err != nil {
						t.Error(err)
					}
				}
			})
		}
		workers.Wait()
		if t.Failed() {
			return
		}
		for name, value := range metrics(t, site) {
			held[name] = append(held[name], value)
		}
	}
	t.Logf("%d requests, %d edits", s.requests.Load(), s.edits.Load())

	// The last third's least, against the first third's most and some room for chance.
	for name, room := range map[string]float64{
		"go_goroutines": 4 * soakCallers, "process_open_fds": 2, "go_memstats_next_gc_bytes": 4 << 20, "process_resident_memory_bytes": 12 << 20,
	} {
		t.Logf("%s: %.0f", name, held[name])
		if early, late := slices.Max(held[name][:phases/3]), slices.Min(held[name][2*phases/3:]); late > early+room {
			t.Errorf("%s grew from %.0f to %.0f", name, early, late)
		}
	}
}

func (s *soak) apply(tenant *tenant, e edit) {
	done, err := s.perform(&e)
	next, want := tenant.state.after(e)
	if err != nil || done != want {
		s.t.Errorf("%s by %s: done is %v: %v", e.verb, e.way, done, err)
	}
	if next.secret != tenant.state.secret && tenant.state.secret != "" {
		tenant.earlier = tenant.state.secret
	}
	if tenant.state = next; next.secret == "" { // ids do not come back, so what is kept for one would show
		tenant.id = fmt.Sprint("later", s.edits.Add(1))
	} else {
		s.edits.Add(1)
	}
}

func (s *soak) change(r *rand.Rand) error {
	time.Sleep(time.Duration(r.Int64N(int64(3 * settling))))
	switch r.IntN(50) {
	case 0:
		return s.daemon.Signal(syscall.SIGHUP)
	case 1:
		_, err := s.Run("", "cache", pick(r, "flush", "disable"))
		if err == nil {
			_, err = s.Run("", "cache", "enable")
		}
		return err
	}
	tenant := pick(r, s.tenants...)
	tenant.Lock()
	defer tenant.Unlock()
	s.apply(tenant, randomEdit(r, tenant.id))
	return nil
}

// call makes some requests on one connection, and ends it well or badly.
func (s *soak) call(r *rand.Rand) error {
	c, err := rig.Dial("unix", s.Socket)
	if err != nil {
		return err
	}
	defer c.Close()
	for range r.IntN(100) {
		if err := s.judge(r, c, pick(r, s.tenants...)); err != nil {
			return err
		}
	}
	type ending struct {
		text   string
		status int // 0 to leave without the reply
	}
	last := pick(r,
		ending{request("GET /v1/status"), 200}, ending{request("GET /metrics"), 200}, ending{request("GET /v1/auth?typo"), 400},
		ending{"nonsense\r\n\r\n", 400}, ending{auth("x", "Cookie: "+strings.Repeat("c", 70_000)), 431},
		ending{request("POST /healthz", "Content-Length: 9"), 405}, ending{"GET /v1/au", 0}, ending{auth("nobody:" + chosenSecret(r)), 0})
	if last.status == 0 {
		return c.Send(last.text)
	}
	if reply, err := c.Ask(last.text); reply.Status != last.status {
		return fmt.Errorf("%.40q: %v, %v", last.text, reply, err)
	}
	return nil
}

func (s *soak) judge(r *rand.Rand, c *rig.Conn, tenant *tenant) error {
	secret := pick(r, chosenSecret(r), string(shadow.GenerateToken()))
	kind, route := r.IntN(5), r.IntN(3)
	if !tenant.TryRLock() {
		return nil
	}
	defer tenant.RUnlock()
	if kind < 3 {
		secret = tenant.state.secret
	} else if kind == 3 {
		secret = tenant.earlier
	}
	s.requests.Add(1)
	got, err := s.verify(c, route, tenant.id, secret)
	if want := tenant.state.verdict(secret); err == nil && got != want {
		return fmt.Errorf("%s is %s, want %s", tenant.id, got, want)
	}
	return err
}
