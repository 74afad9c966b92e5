package transport

import (
	"crypto/tls"
	"io"
	"math"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// ager makes connections look older than they are.
type ager struct {
	t     *testing.T
	limit *limit
	known map[*slot]bool
}

// age makes it as if the one new connection had been idle that long.
func (a ager) age(by time.Duration) {
	a.t.Helper()
	rig.Eventually(a.t, "a new idle connection", func() bool {
		a.limit.mu.Lock()
		defer a.limit.mu.Unlock()
		for s := range a.limit.slots {
			if !a.known[s] && s.idleSince.Load() != math.MaxInt64 {
				a.known[s] = true
				s.markIdle(uptime() - by)
				return true
			}
		}
		return false
	})
}

// checkEviction takes a listener for three connections whose /wait waits for release.
func checkEviction(t *testing.T, l *limit, dial func() *client, waiting, release chan struct{}) {
	a := ager{t, l, make(map[*slot]bool)}
	busy := dial().ping()
	a.age(3 * time.Hour)
	busy.send(get("/wait"))
	receive(t, "the handler", waiting)
	idle := dial().ping()
	a.age(time.Hour)
	slow := dial().ping()
	a.age(2 * time.Hour)
	slow.send("GET /sl") // earns it nothing

	for _, stalled := range []*client{slow, idle} {
		dial().ping()
		stalled.wantClosed()
		a.age(-time.Hour) // fresh, however slow this machine is
	}
	refused := dial().send(get("/body", "Content-Length: 500000") + strings.Repeat(" ", 500_000))
	if reply := refused.want(503, `{"error":"too many connections"}`); reply.Header.Get("Retry-After") != "1" || !reply.Close {
		t.Errorf("got %v", reply)
	}
	refused.wantClosed()

	close(release)
	busy.want(200, "/wait")
	busy.Close()
	rig.Eventually(t, "a free slot", func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		return len(l.slots) == 2 && l.refused == 0 && l.evicted == 0
	})
	dial().ping()
}

func TestFullListener(t *testing.T) {
	forEachKind(t, func(t *testing.T, kind string) {
		s := serve(t, kind, func(s *Server) { s.Listeners[0].MaxConnections = 3 })
		s.dial().ping().Close()
		rig.Eventually(t, "the close", func() bool { return s.count(reading) == 0 })
		checkEviction(t, s.loops[0].acceptors[0].limit, s.dial, s.waiting, s.release)
		s.wantDropped("evicted")
		s.wantDropped("too many connections")
	})
}

func TestFullLimitListener(t *testing.T) {
	for _, kind := range []string{"unix", "tls"} {
		t.Run(kind, func(t *testing.T) {
			inner := newListener(t, kind)
			l := NewLimitListener(Listener{Listener: inner.Listener, TLS: inner.TLS, MaxConnections: 3}, func(Peer, string) {})
			waiting, release := make(chan struct{}, 1), make(chan struct{})
			server := &http.Server{
				ConnState: l.ConnState,
				Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if r.URL.Path == "/wait" {
						waiting <- struct{}{}
						<-release
					}
					io.WriteString(w, r.URL.Path)
				}),
			}
			go server.Serve(l)
			defer server.Close()
			var secure *tls.Config
			if inner.TLS != nil {
				secure = &tls.Config{InsecureSkipVerify: true}
			}
			checkEviction(t, l.limit, func() *client { return dial(t, l.Addr(), secure) }, waiting, release)
		})
	}
}

func TestFullListenerSpeaksEachProtocol(t *testing.T) {
	full := func(s *Server) { s.Listeners[0].MaxConnections = 0 }
	secure := serve(t, "tls", full)
	dial(t, secure.address, nil) // never begins its handshake, and holds nobody up
	secure.dial().send(get("/")).want(503, "too many connections")

	mail := serve(t, "unix", full, func(s *Server) { s.Listeners[0].Role = Saslauthd })
	for range maxRefused + 5 { // the last few may not linger
		if reply, err := io.ReadAll(mail.dial()); string(reply) != "\x00\x00" || err != nil {
			t.Fatalf("saslauthd: %q, %v", reply, err)
		}
	}
}

func TestConnectionsLeaveDescriptorsOver(t *testing.T) {
	for _, c := range []struct {
		listeners   int
		descriptors uint64
		want        int
	}{{4, math.MaxUint64, 4096}, {4, 20_000, 4096}, {1, 4096, 3968}, {2, 1024, 416}, {1, 20, 1}} {
		if got := shareDescriptors(c.listeners, c.descriptors); got != c.want {
			t.Errorf("shareDescriptors(%d, %d) = %d, want %d", c.listeners, c.descriptors, got, c.want)
		}
	}
}
