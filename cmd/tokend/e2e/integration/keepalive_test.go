//go:build integration

package integration

import (
	"io"
	"net"
	"path/filepath"
	"sync/atomic"
	"testing"
)

func TestNginxKeepsItsConnection(t *testing.T) {
	var dials atomic.Int32
	s := newStack(t, func(s sandbox, listen, service string) endpoint {
		// A relay between nginx and the daemon counts the connections.
		relay, err := net.Listen("unix", filepath.Join(s.Dir, "relay.sock"))
		must(t, err)
		t.Cleanup(func() { relay.Close() })
		go func() {
			for {
				front, err := relay.Accept()
				if err != nil {
					return
				}
				dials.Add(1)
				go splice(front, s.Socket)
			}
		}()
		relayed := *s.Site
		relayed.Socket = relay.Addr().String()
		return nginx(sandbox{&relayed, t}, listen, service)
	})

	for range 3 {
		s.wantForwarded(s.proxy.get(t, "/", bearer(s.plain)), "plain", "-")
		s.wantForwarded(s.proxy.send(t, "POST", "/", "body", bearer(s.plain), contentLength("body"), "Connection: close"), "plain", "-")
		s.wantBlocked(s.proxy.get(t, "/"), 401)
		s.wantBlocked(s.proxy.get(t, "/admin", bearer(s.plain)), 403)
	}
	if n := dials.Load(); n != 1 {
		t.Errorf("nginx dialled tokend %d times", n)
	}
}

// splice copies both ways until either side hangs up.
func splice(front net.Conn, socket string) {
	defer front.Close()
	back, err := net.Dial("unix", socket)
	if err != nil {
		return // nginx reports it
	}
	go func() {
		defer back.Close()
		_, _ = io.Copy(back, front)
	}()
	_, _ = io.Copy(front, back)
}
