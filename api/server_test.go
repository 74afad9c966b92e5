package api_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

func TestClientsThatHangUpAreNotHashed(t *testing.T) {
	const clients, password = 30, "the password of a patient client"
	overHTTP := func(secret string) string { return auth("ann:" + secret) }
	for name, ask := range map[string]func(secret string) string{
		"unix": overHTTP, "tcp": overHTTP,
		"verify": func(secret string) string {
			return rig.Post("/v1/verify", fmt.Sprintf(`{"id": "ann", "secret": %q}`, secret))
		},
		"saslauthd": func(secret string) string { return counted("ann", secret, "smtp", "") },
	} {
		t.Run(name, func(t *testing.T) {
			defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2)) // one worker for chosen secrets
			d := newDaemon(t)
			d.Put(shadow.Token{ID: "ann", Scopes: []string{"smtp"}}, password)
			tcp, mux, release := d.listenTCP(), filepath.Join(d.Dir, "mux"), make(chan struct{})
			d.serve(api.Config{
				SaslauthdSocket: mux, Inherited: map[string][]net.Listener{"tcp": {tcp}},
				Verifier: verifycache.Options{OnHash: func(string, time.Duration) { <-release }},
			})
			network, address := "unix", d.Socket
			switch name {
			case "tcp":
				network, address = "tcp", tcp.Addr().String()
			case "saslauthd":
				address = mux
			}
			send := func(secret string) *rig.Conn {
				c, err := rig.Dial(network, address)
				must(t, err)
				t.Cleanup(func() { c.Close() })
				must(t, c.Send(ask(secret)))
				return c
			}
			metric := func(name string) int {
				samples, err := d.Metrics()
				must(t, err)
				return int(samples["tokend_"+name])
			}
			awaitQueue := func(depth int) {
				rig.Eventually(d.T, fmt.Sprint("a queue of ", depth), func() bool { return metric(`hash_queue_depth{lane="other"}`) == depth })
			}

			send("holds the only worker")
			rig.Eventually(d.T, "the first hash", func() bool { return metric("hashes_total") == 1 })
			patient := send(password)
			must(t, patient.Conn.(interface{ CloseWrite() error }).CloseWrite())
			var leaving []*rig.Conn
			for i := range clients {
				leaving = append(leaving, send(fmt.Sprint("guess", i)))
			}
			awaitQueue(2 + clients)
			for _, c := range leaving {
				c.Close()
			}
			awaitQueue(2)
			close(release)

			if name == "saslauthd" {
				if reply := readAll(t, patient); reply != counted("OK") {
					t.Errorf("the client that only half-closed got %q", reply)
				}
			} else if reply, err := patient.Receive(); reply.Status != 200 {
				t.Errorf("the client that only half-closed got %v, %v", reply, err)
			}
			// Hashes that merely waited too long would be counted as busy.
			if hashes, busy := metric("hashes_total"), metric(`verdicts_total{reason="busy"}`); hashes != 2 || busy != 0 {
				t.Errorf("%d hashes and %d busy verdicts, want 2 and 0", hashes, busy)
			}
		})
	}
}

func TestStoppingWaitsForAHash(t *testing.T) {
	d := newDaemon(t)
	token := d.Create("ci")
	hashing, release := make(chan bool), make(chan bool)
	stop := d.serve(api.Config{Verifier: verifycache.Options{OnHash: func(string, time.Duration) {
		hashing <- true
		<-release
	}}})
	idle, waiting := d.Dial(d.Socket), d.Dial(d.Socket)
	d.ExpectOn(idle, 200, request("GET /healthz"))
	must(t, waiting.Send(auth(token)))
	<-hashing
	go func() {
		d.ExpectClosed(idle) // so the drain has begun
		close(release)
	}()
	stop()
	if reply, err := waiting.Receive(); reply.Status != 200 {
		t.Errorf("got %v, %v", reply, err)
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
		d.ExpectOn(rig.NewConn(c), 200, request("GET /healthz"))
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

func TestSocketPathThatCannotBeUsed(t *testing.T) {
	d := newDaemon(t)
	d.serve(api.Config{})
	live, at := d.Socket, func(name string) string { return filepath.Join(d.Dir, name) }
	must(t, os.Symlink(live, at("link")))
	must(t, os.Mkdir(at("directory"), 0o700))
	datagrams, err := net.ListenPacket("unixgram", at("datagrams"))
	must(t, err)
	defer datagrams.Close()

	for path, cause := range map[string]string{
		live: "already listening", d.File: "not a socket", at("link"): "not a socket", at("directory"): "not a socket",
		at("datagrams"): "may be in use", at("missing/s"): "no such file", at(strings.Repeat("s", 108)): "longer than 107",
		"@tokend-test": "abstract",
	} {
		before, _ := os.Lstat(path)
		d.Socket = path
		if _, err := d.listen(api.Config{SaslauthdSocket: at("mux")}); err == nil || !strings.Contains(err.Error(), cause) || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: got %v, want an error with %q", path, err, cause)
		}
		if after, _ := os.Lstat(path); (before != nil || after != nil) && !os.SameFile(before, after) {
			t.Errorf("%s was not left alone", path)
		}
		if _, err := os.Lstat(at("mux")); err == nil {
			t.Errorf("%s: the failed start left its other socket behind", path)
		}
	}
	d.Socket = live
	d.Expect(200, request("GET /healthz"))
}

func TestStoppingLeavesASuccessorsSocket(t *testing.T) {
	d := newDaemon(t)
	stopFirst := d.serve(api.Config{})
	must(t, os.Remove(d.Socket))
	stopSecond := d.serve(api.Config{})
	stopFirst()
	d.Expect(200, request("GET /healthz"))
	stopSecond()
	if _, err := os.Lstat(d.Socket); err == nil {
		t.Error("the socket outlives its daemon")
	}
}
