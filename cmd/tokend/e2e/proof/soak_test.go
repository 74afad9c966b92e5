package proof

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/api/usage"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

const (
	soakCallers = 6
	soakPrefix  = "soak-"
)

// A soakToken is a token whose verdicts are certain, since it is not asked about
// while it is edited. The others are.
type soakToken struct {
	sync.RWMutex
	id      string
	state   state
	earlier string // a secret that has ended
}

type soak struct {
	editor
	t      *testing.T
	daemon *rig.Process
	tokens []*soakToken

	requests, edits, apiEdits atomic.Int64
	accepted                  atomic.Int64         // of requests
	metered                   map[string]usage.Row // what spend has seen of each id
}

// TestSoak mixes every kind of request with edits by the CLI, the management API
// and outside programs, and pauses now and then to read what both servers hold.
// Meanwhile it spends quotas, and at the end usage must be what it has counted.
func TestSoak(t *testing.T) {
	t.Parallel()
	const phases = 12
	r, box := seeded(t), newHost(t)
	s := &soak{editor: editor{Host: box}, t: t, daemon: serve(t, box, box.Command("serve", "--cache-size", "12"))}
	admin := s.startAdmin()
	s.metered = make(map[string]usage.Row)
	s.Must("owner", "set", "acme", "--quota", "1000000000/total")
	for i := range 16 {
		token := &soakToken{id: fmt.Sprint(soakPrefix, "first", i)}
		s.apply(token, edit{verb: "create", id: token.id, way: byRename, cost: cheap})
		s.tokens = append(s.tokens, token)
	}

	held := make(map[string][]float64)
	for range phases {
		end := time.Now().Add(quickOrLong(6*time.Second, 10*time.Minute) / phases)
		going := func() bool { return time.Now().Before(end) && !t.Failed() }
		var workers sync.WaitGroup
		for i := range soakCallers + 3 {
			r, work := fork(r), s.call
			if i == soakCallers {
				work = s.spend
			} else if i > soakCallers {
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
		samples := box.MustMetrics()
		samples["admin_resident_kib"] = statusKiB(t, admin, "VmRSS")
		open, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", admin.Pid())) // only root may look
		samples["admin_open_fds"] = float64(len(open))
		for name, value := range samples {
			held[name] = append(held[name], value)
		}
	}
	t.Logf("%d requests, %d edits, %d of them by the API", s.requests.Load(), s.edits.Load(), s.apiEdits.Load())

	s.checkUsage()

	// The last third's least, against the first third's most and some room for chance.
	for name, room := range map[string]float64{
		"go_goroutines": 4 * soakCallers, "process_open_fds": 2, "go_memstats_next_gc_bytes": 4 << 20, "process_resident_memory_bytes": 12 << 20,
		"admin_resident_kib": 12 << 10, "admin_open_fds": 2,
	} {
		t.Logf("%s: %.0f", name, held[name])
		if early, late := slices.Max(held[name][:phases/3]), slices.Min(held[name][2*phases/3:]); late > early+room {
			t.Errorf("%s grew from %.0f to %.0f", name, early, late)
		}
	}
}

func (s *soak) startAdmin() *rig.Process {
	issuer := s.Must("create", "issuer", "--scheme", "sha256", "--issue-prefix", soakPrefix)
	socket := s.Dir + "/admin.sock"
	p, err := rig.Start(s.Command("admin", "--admin-socket", socket), s.Dir+"/admin.log")
	must(s.t, err)
	c := client.New(socket)
	s.t.Cleanup(func() {
		c.Close()
		must(s.t, p.Stop())
	})
	must(s.t, p.WaitListening("unix", socket))
	s.admin = client.NewAdmin(c, issuer)
	return p
}

func (s *soak) apply(token *soakToken, e edit) {
	done, err := s.perform(&e)
	next, want := token.state.after(e)
	if err != nil || done != want {
		s.t.Errorf("%s by %s: done is %v: %v", e.verb, e.way, done, err)
	}
	if next.secret != token.state.secret && token.state.secret != "" {
		token.earlier = token.state.secret
	}
	if token.state = next; next.secret == "" { // ids do not come back, so what is kept for one would show
		token.id = fmt.Sprint(soakPrefix, "later", s.edits.Add(1))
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
	token := pick(r, s.tokens...)
	token.Lock()
	defer token.Unlock()
	e := randomEdit(r, token.id)
	if r.IntN(3) == 0 {
		e.way = byAPI
		s.apiEdits.Add(1)
	}
	s.apply(token, e)
	return nil
}

// spend makes a token with a quota, spends exactly that, and deletes the token.
func (s *soak) spend(r *rand.Rand) error {
	row, quota := usage.Row{ID: fmt.Sprint("metered-", len(s.metered)), Owner: "acme"}, 1+r.Int64N(2000)
	token, err := s.Run("", "create", row.ID, "--owner", row.Owner, "--quota", fmt.Sprint(quota, "/total"))
	if err != nil {
		return err
	}
	for row.Cost < quota || row.Refused == 0 {
		cost, rewrites := 1+r.Int64N(5), s.rewrites.Load()
		reply, err := s.Ask(request(fmt.Sprint("GET /v1/auth?cost=", cost), "Authorization: Bearer "+token))
		switch fits := row.Cost+cost <= quota; {
		case reply.Status == 503 && (rewrites%2 == 1 || s.rewrites.Load() != rewrites):
		case reply.Status == 200 && fits:
			row.Requests, row.Cost = row.Requests+1, row.Cost+cost
		case reply.Status == 429 && !fits:
			row.Refused++
		default:
			return fmt.Errorf("at %+v of a quota of %d: %v, %v", row, quota, reply, err)
		}
	}
	s.metered[row.ID] = row
	_, err = s.Run("", "delete", row.ID)
	return err
}

func (s *soak) checkUsage() {
	must(s.t, s.daemon.Stop())
	metered, accepted, now := make(map[string]usage.Row), int64(0), time.Now().UTC()
	for _, month := range []time.Time{now.AddDate(0, 0, -now.Day()), now} { // the soak may span two
		var report usage.Report
		must(s.t, json.Unmarshal([]byte(s.Must("usage", "--json", "--month", month.Format("2006-01"))), &report))
		for _, row := range report.Rows {
			if before := metered[row.ID]; row.Owner == "" {
				accepted += row.Requests
			} else {
				row.Requests, row.Cost, row.Refused = row.Requests+before.Requests, row.Cost+before.Cost, row.Refused+before.Refused
				metered[row.ID] = row
			}
		}
	}
	s.t.Logf("%d quotas spent, and %d other requests accepted", len(s.metered), s.accepted.Load())
	if len(metered) == 0 || !maps.Equal(metered, s.metered) || accepted != s.accepted.Load() {
		s.t.Errorf("usage has %d other requests, and of the quotas\n%v\nwant\n%v", accepted, metered, s.metered)
	}
}

// call makes some requests on one connection, and ends it well or badly.
func (s *soak) call(r *rand.Rand) error {
	c, err := rig.Dial("unix", s.Socket)
	if err != nil {
		return err
	}
	defer c.Close()
	for range r.IntN(100) {
		if err := s.checkVerdict(r, c, pick(r, s.tokens...)); err != nil {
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

func (s *soak) checkVerdict(r *rand.Rand, c *rig.Conn, token *soakToken) error {
	secret := pick(r, chosenSecret(r), string(shadow.GenerateToken()))
	kind, route := r.IntN(5), r.IntN(3)
	if !token.TryRLock() {
		return nil
	}
	defer token.RUnlock()
	if kind < 3 {
		secret = token.state.secret
	} else if kind == 3 {
		secret = token.earlier
	}
	s.requests.Add(1)
	got, err := s.verify(c, route, token.id, secret)
	if got == "accepted" {
		s.accepted.Add(1)
	}
	if want := token.state.verdict(secret); err == nil && got != want {
		return fmt.Errorf("%s is %s, want %s", token.id, got, want)
	}
	return err
}
