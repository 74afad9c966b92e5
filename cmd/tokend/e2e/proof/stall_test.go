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

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

const (
	maxConnections = 4096
	timeout        = 10 * time.Second
)

var ping = request("GET /healthz")

// openMany opens that many connections, and calls begin for each.
func openMany(t *testing.T, box *rig.Host, size int, begin func(i int, c *rig.Conn)) []*rig.Conn {
	var descriptors syscall.Rlimit
	must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &descriptors))
	if descriptors.Cur < maxConnections+500 {
		t.Skipf("the limit on open files is only %d", descriptors.Cur)
	}
	conns := make([]*rig.Conn, size)
	for i := range conns {
		conns[i] = box.Dial(box.Socket)
		begin(i, conns[i])
	}
	return conns
}

// fillSocket sends requests and reads nothing, until the daemon is stuck writing replies.
func fillSocket(c *rig.Conn) {
	for requests := []byte(strings.Repeat(request("GET /"), 1000)); c.SetWriteDeadline(time.Now().Add(20*time.Millisecond)) == nil; {
		if _, err := c.Write(requests); err != nil {
			return
		}
	}
}

// awaitVerdict calls as a real client would, trying again while it is refused.
func awaitVerdict(t *testing.T, box *rig.Host, token string) {
	began := time.Now()
	for {
		reply, err := box.Ask(auth(token))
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

// statusKiB reads a size from a process's status file.
func statusKiB(t *testing.T, p *rig.Process, field string) (kib float64) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid()))
	must(t, err)
	_, rest, _ := strings.Cut(string(status), field+":")
	_, err = fmt.Sscan(rest, &kib)
	must(t, err)
	return kib
}

func TestLimitOnConnections(t *testing.T) {
	box := newHost(t)
	serve(t, box, capped(box.Command("serve"), 512))
	// One too many is refused or evicts an idle one, depending on the machine's speed.
	conns := openMany(t, box, maxConnections+50, func(i int, c *rig.Conn) {
		began := time.Now()
		reply, err := c.Ask(ping)
		refused := i >= maxConnections && reply.Status == 503 && strings.Contains(reply.Body, "too many connections")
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
	if open != maxConnections {
		t.Errorf("%d connections are served at once", open)
	}
}

// Errors in sending are ignored, since some connections are refused or evicted.
func TestStalledConnections(t *testing.T) {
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
				fillSocket(c)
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
			box := newHost(t)
			token := box.Must("create", "ci", "--scheme", "sha256")
			daemon := serve(t, box, capped(box.Command("serve"), kind.capMiB))
			conns := openMany(t, box, maxConnections+50, kind.begin)
			var dripping sync.WaitGroup
			t.Cleanup(dripping.Wait)
			dripping.Go(func() {
				for ; kind.drip && t.Context().Err() == nil; time.Sleep(200 * time.Millisecond) {
					for _, c := range conns {
						_ = c.Send("c")
					}
				}
			})
			awaitVerdict(t, box, token)
			t.Logf("peak memory: %.0f KiB", statusKiB(t, daemon, "VmHWM"))
		})
	}
}

// With few descriptors, connections must not take those that reading the store needs.
func TestManyConnectionsUnderALowLimitOnFiles(t *testing.T) {
	box := newHost(t)
	serve(t, box, limited(box.Command("serve"), "-n", 256))
	openMany(t, box, 400, func(_ int, c *rig.Conn) { _, _ = c.Ask(ping) })
	awaitVerdict(t, box, box.Must("create", "ci", "--scheme", "sha256"))
}

func TestTimeouts(t *testing.T) {
	t.Parallel() // it only waits
	box := newHost(t)
	serve(t, box, box.Command("serve"))
	idle, began := box.Dial(box.Socket), time.Now()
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
		c := box.Dial(box.Socket)
		clients.Go(func() {
			stall(c)
			if reply, err := c.Receive(); reply.Status != 408 || time.Since(began) < timeout || time.Since(began) > timeout+quick {
				t.Errorf("%s: %v, %v after %v", kind, reply, err, time.Since(began))
			}
		})
	}
	neverReads := box.Dial(box.Socket)
	must(t, neverReads.SetWriteDeadline(began.Add(timeout+quick)))
	if _, err := neverReads.Write([]byte(strings.Repeat(ping, 200_000))); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("a client that never reads is not cut off: %v", err)
	}
	clients.Wait()

	time.Sleep(time.Until(began.Add(quickOrLong(timeout+time.Second, 62*time.Second))))
	if reply, err := idle.Ask(ping); reply.Status != 200 {
		t.Errorf("a connection that was idle for %v: %v, %v", time.Since(began), reply, err)
	}
}
