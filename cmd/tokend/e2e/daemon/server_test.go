package daemon

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/verifycache"
)

func TestSIGTERMDrains(t *testing.T) {
	d := newDaemon(t)
	body := `{"secret": "` + d.create("ci") + `"}`
	p := d.StartDaemon()
	idle, underWay := d.Dial(d.Socket), d.Dial(d.Socket)
	d.wantOn(idle, 200, request("GET /healthz"))
	d.wantOn(underWay, 100, request("POST /v1/verify", fmt.Sprint("Content-Length: ", len(body)), "Expect: 100-continue"))

	must(t, p.Signal(syscall.SIGTERM))
	d.wantClosed(idle)
	if _, err := d.Ask(request("GET /healthz")); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a new connection while draining: %v", err)
	}
	if reply := d.wantOn(underWay, 200, body); !reply.Close {
		t.Error("the last reply does not say that the connection ends")
	}
	must(t, p.Wait())
	if state, err := os.ReadFile(d.StateDir + "/last-use.json"); !strings.Contains(string(state), `"last"`) {
		t.Errorf("the use made while draining is not saved: %s, %v", state, err)
	}
}

func TestStoppingWaitsForAHash(t *testing.T) {
	d := newDaemon(t)
	token := d.create("ci")
	hashing, release := make(chan bool), make(chan bool)
	stop := d.serve(api.Config{Verifier: verifycache.Options{OnHash: func(string, time.Duration) {
		hashing <- true
		<-release
	}}})
	idle, waiting := d.Dial(d.Socket), d.Dial(d.Socket)
	d.wantOn(idle, 200, request("GET /healthz"))
	must(t, waiting.Send(auth(token)))
	<-hashing
	go func() {
		d.wantClosed(idle) // so the drain has begun
		close(release)
	}()
	stop()
	if reply, err := waiting.Receive(); reply.Status != 200 {
		t.Errorf("got %v, %v", reply, err)
	}
}

func TestSIGHUPRereadsAndKeepsTheCache(t *testing.T) {
	d := newDaemon(t)
	token := d.create("ci", "aaaa")
	p := d.StartDaemon()
	c := d.Dial(d.Socket)
	d.wantOn(c, 200, auth(token))

	// A store through a mapping that is already dirty moves no time and raises no
	// event, so only a forced reload finds it.
	f, err := os.OpenFile(d.File, os.O_RDWR, 0)
	must(t, err)
	defer f.Close()
	text, err := os.ReadFile(d.File)
	must(t, err)
	mapped, err := syscall.Mmap(int(f.Fd()), 0, len(text), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	must(t, err)
	defer syscall.Munmap(mapped)
	scope := mapped[strings.Index(string(text), `"aaaa"`)+1:]
	copy(scope, "aaaa")
	for began := time.Now(); time.Since(began) < 100*time.Millisecond; { // until the store trusts the file's stat
		d.wantOn(c, 200, auth(token))
	}
	copy(scope, "bbbb")

	must(t, p.Signal(syscall.SIGHUP))
	d.awaitLog("msg=reloaded")
	d.wantOn(c, 200, request("GET /v1/auth?scope=bbbb", bearer(token)))

	must(t, p.Signal(syscall.SIGHUP))
	rig.Eventually(d.T, "the second reload", func() bool { return strings.Count(d.log(), "msg=reloaded") == 2 })
	d.costs(0, "an unchanged token after SIGHUP", d.asks(2, 200, token))
}

func TestStartsOnABadFile(t *testing.T) {
	for cause, spoil := range map[string]func(*rig.Sandbox) error{
		"no such file":   func(s *rig.Sandbox) error { return os.Remove(s.File) },
		"empty":          func(s *rig.Sandbox) error { return s.Write("") },
		"line 2":         func(s *rig.Sandbox) error { return s.Write("{\n]") },
		"version":        func(s *rig.Sandbox) error { return s.Write(`{"version": 2, "tokens": {}}`) },
		"world-writable": func(s *rig.Sandbox) error { return os.Chmod(s.File, 0o666) },
		"not a regular":  func(s *rig.Sandbox) error { return errors.Join(os.Remove(s.File), syscall.Mkfifo(s.File, 0o600)) },
	} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			d := newDaemon(t)
			token := d.create("ci")
			good, err := os.ReadFile(d.File)
			must(t, err)
			must(t, spoil(d.Sandbox))
			d.StartDaemon()

			d.want(200, request("GET /healthz"))
			if body := d.want(503, request("GET /readyz")).Body; body != "unavailable\n" {
				t.Errorf("/readyz says %q", body)
			}
			d.want(503, auth(token))
			d.want(503, request("GET /v1/auth"))
			d.want(200, request("GET /metrics"))
			if s := d.status(); !strings.Contains(s.Error, cause) || s.Digest != "" || s.Tokens != 0 {
				t.Errorf("the status is %+v", s)
			}
			d.awaitLog("bad file")

			must(t, d.Write(string(good)))
			d.want(200, auth(token))
			d.want(200, request("GET /readyz"))
			must(t, spoil(d.Sandbox))
			d.want(503, auth(token))
			must(t, d.Write(string(good)))
			d.costs(0, "a token that was warm before the gap", d.asks(1, 200, token))
		})
	}
}

func TestConfigCheck(t *testing.T) {
	for _, c := range []struct {
		config api.Config
		cause  string
	}{
		{api.Config{Listen: "127.0.0.1:1"}, ""}, {api.Config{Listen: "[::1]:1"}, ""}, {api.Config{Listen: ":1", Plaintext: true}, ""},
		{api.Config{Listen: ":1", TLSCert: "c", TLSKey: "k"}, ""},
		{api.Config{Listen: ":1"}, "not loopback"}, {api.Config{Listen: "0.0.0.0:1"}, "not loopback"}, {api.Config{Listen: "1"}, "HOST:PORT"},
		{api.Config{MetricsListen: "1"}, "HOST:PORT"}, {api.Config{Listen: ":1", TLSCert: "c"}, "go together"},
		{api.Config{TLSCert: "c", TLSKey: "k"}, "needs --listen"}, {api.Config{Listen: ":1", TLSCert: "c", TLSKey: "k", Plaintext: true}, "contradicts"},
	} {
		if err := c.config.Check(); (err == nil) != (c.cause == "") || err != nil && !strings.Contains(err.Error(), c.cause) {
			t.Errorf("%+v: got %v, want %q", c.config, err, c.cause)
		}
	}
}

func TestFailedReloadIsReportedAndKeepsTheCertificate(t *testing.T) {
	d := newDaemon(t)
	tcp, cert, key := d.listenTCP(), d.Dir+"/cert.pem", d.Dir+"/key.pem"
	connects := func(trust *tls.Config) {
		t.Helper()
		c, err := tls.Dial("tcp", tcp.Addr().String(), trust)
		must(t, err)
		defer c.Close()
		d.wantOn(rig.NewConn(c), 200, request("GET /healthz"))
	}
	first, err := rig.WriteCertificate(cert, key)
	must(t, err)
	d.serve(api.Config{Inherited: map[string][]net.Listener{"tcp": {tcp}}, TLSCert: cert, TLSKey: key})

	must(t, os.WriteFile(cert, []byte("cut short"), 0o600))
	if err := d.client().Reload(t.Context()); err == nil || !strings.Contains(err.Error(), cert) {
		t.Errorf("with a broken certificate: %v", err)
	}
	connects(first)

	second, err := rig.WriteCertificate(cert, key)
	must(t, errors.Join(err, d.client().Reload(t.Context())))
	connects(second)

	must(t, d.Write("{"))
	if err := d.client().Reload(t.Context()); err == nil || !strings.Contains(err.Error(), d.File) {
		t.Errorf("with a bad file: %v", err)
	}
}
