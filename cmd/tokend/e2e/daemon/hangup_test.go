package daemon

import (
	"fmt"
	"net"
	"path/filepath"
	"runtime"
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
			d.put(shadow.Token{ID: "ann", Scopes: []string{"smtp"}}, password)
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
