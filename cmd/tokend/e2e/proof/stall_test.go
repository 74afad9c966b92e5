package proof

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/internal/rig"
)

const (
	places  = 4096
	timeout = 10 * time.Second
)

var ping = request("GET /healthz")

// crowd opens more connections than there are places, and has each begin.
func crowd(t *testing.T, site *rig.Site, size int, begin func(i int, c *rig.Conn)) []*rig.Conn {
	var descriptors syscall.Rlimit
	must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &descriptors))
	if descriptors.Cur < places+500 {
		t.Skipf("the limit on open files is only %d", descriptors.Cur)
	}
	conns := make([]*rig.Conn, size)
	for i := range conns {
		conns[i] = dial(t, site)
		begin(i, conns[i])
	}
	return conns
}

// stuff sends requests and reads nothing, until the daemon is stuck writing replies.
func stuff(c *rig.Conn) {
	for requests := []byte(strings.Repeat(request("GET /"), 1000)); c.SetWriteDeadline(time.Now().Add(20*time.Millisecond)) == nil; {
		if _, err := c.Write(requests); err != nil {
			return
		}
	}
}

// awaitVerdict calls as a real client would, trying again while it is turned away.
func awaitVerdict(t *testing.T, site *rig.Site, token string) {
	began := time.Now()
	for {
		reply, err := site.Ask(auth(token))
		if took := time.Since(began); took > timeout {
			t.Fatalf("a real caller has been shut out for %v: %v, %v", took, reply, err)
		} else if reply.Status == 200 {
			t.Logf("a real caller was answered after %v", took)
			return
		} else if err == nil && reply.Status != 503 {
			t.Fatalf("a real caller got %v", reply)
		}
		time.Sleep(20 * time.Millisecond)
	}
}

func peakMemory(t *testing.T, p *rig.Process) string {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid()))
	must(t, err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	peak, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(peak)
}

func TestLimitOnConnections(t *testing.T) {
	site := newSite(t)
	serve(t, site, capped(site.Command("serve"), 512))
	// One too many is refused or takes an idle one's place, as the machine's speed has it.
	conns := crowd(t, site, places+50, func(i int, c *rig.Conn) {
		began := time.Now()
		reply, err := c.Ask(ping)
		refused := i >= places && reply.Status == 503 && strings.Contains(reply.Body, "too many connections")
		if err != nil || reply.Status != 200 && !refused || time.Since(began) > quick {
			t.Fatalf("connection %d: %v, %v after %v", i, reply, err, time.Since(began))
		}
	})
	open := 0
	for _, c := range conns {
		if reply, _ := c.Ask(ping); reply.Status == 200 {
			open++
		}
	}
	if open != places {
		t.Errorf("%d connections are served at once", open)
	}
}

// Errors are ignored in a crowd's sending: some of it is turned away or displaced.
func TestStalledCrowds(t *testing.T) {
	sends := func(text string) func(int, *rig.Conn) { return func(_ int, c *rig.Conn) { _ = c.Send(text) } }
	cookie := "Cookie: " + strings.Repeat("c", 63<<10)
	for _, kind := range []struct {
		name     string
		begin    func(int, *rig.Conn)
		drip     bool
		capMiB   int
		longOnly bool
	}{
		{name: "silent", capMiB: 512, begin: func(int, *rig.Conn) {}},
		{name: "slow-sending", capMiB: 512, begin: sends("GET /v1/auth HTTP/1.1\r\nCookie: "), drip: true},
		{name: "idle", capMiB: 512, begin: func(_ int, c *rig.Conn) { _, _ = c.Ask(ping) }},
		{name: "never-reading", capMiB: 512, begin: func(i int, c *rig.Conn) {
			if _ = c.Send(ping + ping); i < quickOrLong(16, 256) { // full buffers cost the kernel 400 KiB each
				stuff(c)
			}
		}},
		{name: "short lines", capMiB: 1536, begin: sends("GET /v1/auth HTTP/1.1\r\n" + strings.Repeat("a:\n", 20_000))},
		{name: "idle after large headers", capMiB: 1024, longOnly: true, begin: func(_ int, c *rig.Conn) { _, _ = c.Ask(auth("x", cookie)) }},
		{name: "largest requests", capMiB: 2560, longOnly: true, begin: sends(
			request("POST /v1/verify", "Content-Length: 65536", strings.Repeat("a:\n", 1000)+cookie[:60<<10]) + strings.Repeat(" ", 65535))},
	} {
		if kind.longOnly && !isLong() {
			continue
		}
		t.Run(kind.name, func(t *testing.T) {
			site := newSite(t)
			token := run(t, site, "create", "ci", "--scheme", "sha256")
			daemon := serve(t, site, capped(site.Command("serve"), kind.capMiB))
			conns := crowd(t, site, places+50, kind.begin)
			var dripping sync.WaitGroup
			t.Cleanup(dripping.Wait)
			dripping.Go(func() {
				for ; kind.drip && t.Context().Err() == nil; time.Sleep(200 * time.Millisecond) {
					for _, c := range conns {
						_ = c.Send("c")
					}
				}
			})
			awaitVerdict(t, site, token)
			t.Logf("peak memory: %s", peakMemory(t, daemon))
		})
	}
}

// With few descriptors, connections must not take those that reading the store needs.
func TestCrowdUnderALowLimitOnFiles(t *testing.T) {
	site := newSite(t)
	serve(t, site, limited(site.Command("serve"), "-n", 256))
	crowd(t, site, 400, func(_ int, c *rig.Conn) { _, _ = c.Ask(ping) })
	awaitVerdict(t, site, run(t, site, "create", "ci", "--scheme", "sha256"))
}

func TestTimeouts(t *testing.T) {
	t.Parallel() // it only waits
	site := newSite(t)
	serve(t, site, site.Command("serve"))
	idle, began := dial(t, site), time.Now()
	_, err := idle.Ask(ping)
	must(t, err)

	var clients sync.WaitGroup
	for kind, stall := range map[string]func(*rig.Conn){
		"silent":       func(*rig.Conn) {},
		"half a body":  func(c *rig.Conn) { _ = c.Send(request("POST /v1/verify", "Content-Length: 9") + "{") },
		"half a later": func(c *rig.Conn) { _, _ = c.Ask(ping + "GET /heal") },
		"slow-sending": func(c *rig.Conn) {
			clients.Go(func() {
				for text := "GET /"; c.Send(text) == nil && time.Since(began) < 3*timeout; text = "a" {
					time.Sleep(100 * time.Millisecond)
				}
			})
		},
	} {
		c := dial(t, site)
		clients.Go(func() {
			stall(c)
			if reply, err := c.Receive(); reply.Status != 408 || time.Since(began) < timeout || time.Since(began) > timeout+quick {
				t.Errorf("%s: %v, %v after %v", kind, reply, err, time.Since(began))
			}
		})
	}
	deaf := dial(t, site)
	must(t, deaf.SetWriteDeadline(began.Add(timeout+quick)))
	if _, err := deaf.Write([]byte(strings.Repeat(ping, 200_000))); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("a client that never reads is not cut off: %v", err)
	}
	clients.Wait()

	time.Sleep(time.Until(began.Add(quickOrLong(timeout+time.Second, 62*time.Second))))
	if reply, err := idle.Ask(ping); reply.Status != 200 {
		t.Errorf("a connection that was idle for %v: %v, %v", time.Since(began), reply, err)
	}
}
