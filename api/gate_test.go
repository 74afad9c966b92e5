package api

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"maps"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/api/internal/rig"
	"github.com/tokend/tokend/verifycache"
)

func (g *gate) holders() []*conn {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Keys(g.held))
}

// age makes it as if the one connection at g that is not among known had waited that long.
func (d *daemon) age(g *gate, known []*conn, by time.Duration) *conn {
	d.t.Helper()
	var found []*conn
	d.await("a new connection", func() bool {
		found = slices.DeleteFunc(g.holders(), func(c *conn) bool { return slices.Contains(known, c) })
		return len(found) == 1
	})
	found[0].waitingSince.Store(int64(uptime() - by))
	return found[0]
}

func TestFullGate(t *testing.T) {
	d := newDaemon(t)
	token := d.create("ci")
	hashing, release := make(chan bool), make(chan bool)
	var g *gate
	d.serve(Config{Verifier: verifycache.Options{OnHash: func(string, time.Duration) {
		hashing <- true
		<-release
	}}}, func(only *gate) { g, only.places = only, 3 })
	probe := request("GET /healthz")

	beingAnswered := d.dial()
	d.age(g, nil, 3*time.Hour)
	must(t, beingAnswered.Send(auth(token)))
	<-hashing
	known := g.holders()
	idle := d.dial()
	d.wantOn(idle, 200, probe)
	known = append(known, d.age(g, known, time.Hour))
	slow := d.dial()
	known = append(known, d.age(g, known, 2*time.Hour))
	must(t, slow.Send("GET /heal")) // earns it nothing

	for _, stalled := range []*rig.Conn{slow, idle} {
		d.wantOn(d.dial(), 200, probe)
		if reply, err := stalled.Receive(); err == nil {
			t.Errorf("a stalled connection got %v", reply)
		}
		known = append(known, d.age(g, known, -time.Hour)) // fresh, however slow this machine is
	}
	refused := d.dial()
	reply := d.wantOn(refused, 503, rig.Post("/v1/verify", strings.Repeat(" ", 500_000)))
	if reply.Body != `{"error":"too many connections"}`+"\n" || reply.Header.Get("Retry-After") != "1" || !reply.Close {
		t.Errorf("got %v", reply)
	}
	d.wantClosed(refused)
	d.awaitLog(`cause="too many connections"`)
	d.awaitLog("its place was needed")

	close(release)
	d.wantOn(beingAnswered, 200, "")
	beingAnswered.Close()
	d.await("a free place", func() bool { return len(g.holders()) == 2 })
	d.want(200, probe)
}

func TestFullGateSpeaksEachProtocol(t *testing.T) {
	d := newDaemon(t)
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	leaf, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	must(t, err)
	mux := filepath.Join(d.Dir, "mux")
	d.serve(Config{SaslauthdSocket: mux}, func(g *gate) {
		g.places = 0
		if g.Addr().String() == d.Socket {
			g.tls = &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{leaf}, PrivateKey: private}}}
		}
	})

	// A client that never begins its handshake holds nobody up.
	d.dial()
	d.wantOn(rig.NewConn(tls.Client(d.dial(), &tls.Config{InsecureSkipVerify: true})), 503, request("GET /healthz"))

	c, err := rig.Dial("unix", mux)
	must(t, err)
	defer c.Close()
	if reply, err := io.ReadAll(c); string(reply) != "\x00\x07NO busy" || err != nil {
		t.Errorf("saslauthd: %q, %v", reply, err)
	}
}

func TestPlacesLeaveDescriptorsOver(t *testing.T) {
	for _, c := range []struct {
		listeners   int
		descriptors uint64
		want        int
	}{{4, math.MaxUint64, 4096}, {4, 20_000, 4096}, {1, 4096, 3968}, {2, 1024, 416}, {1, 20, 1}} {
		if got := placesFor(c.listeners, c.descriptors); got != c.want {
			t.Errorf("placesFor(%d, %d) = %d, want %d", c.listeners, c.descriptors, got, c.want)
		}
	}
}
