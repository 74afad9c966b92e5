package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/api/usage"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func TestSIGTERMDrains(t *testing.T) {
	d := newDaemon(t)
	body := `{"secret": "` + d.Create("ci") + `"}`
	p := d.StartDaemon()
	idle, underWay := d.Dial(d.Socket), d.Dial(d.Socket)
	d.ExpectOn(idle, 200, request("GET /healthz"))
	d.ExpectOn(underWay, 100, request("POST /v1/verify", fmt.Sprint("Content-Length: ", len(body)), "Expect: 100-continue"))

	must(t, p.Signal(syscall.SIGTERM))
	d.ExpectClosed(idle)
	if _, err := d.Ask(request("GET /healthz")); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a new connection while draining: %v", err)
	}
	if reply := d.ExpectOn(underWay, 200, body); !reply.Close {
		t.Error("the last reply does not say that the connection ends")
	}
	must(t, p.Wait())
	if report, err := (usage.Reader{Dir: d.StateDir}).Report(usage.Query{}); err != nil || len(report.Rows) == 0 {
		t.Errorf("the use made while draining is not saved: %v, %v", report, err)
	}
}

func TestSIGHUPRereadsAndKeepsTheCache(t *testing.T) {
	d := newDaemon(t)
	token := d.Create("ci", "aaaa")
	p := d.StartDaemon()
	c := d.Dial(d.Socket)
	d.ExpectOn(c, 200, auth(token))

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
		d.ExpectOn(c, 200, auth(token))
	}
	copy(scope, "bbbb")

	must(t, p.Signal(syscall.SIGHUP))
	d.AwaitLog("msg=reloaded")
	d.ExpectOn(c, 200, request("GET /v1/auth?scope=bbbb", bearer(token)))

	must(t, p.Signal(syscall.SIGHUP))
	rig.Eventually(d.T, "the second reload", func() bool { return strings.Count(d.Log(), "msg=reloaded") == 2 })
	d.Costs(0, "an unchanged token after SIGHUP", d.Asks(2, 200, token))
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
			token := d.Create("ci")
			good, err := os.ReadFile(d.File)
			must(t, err)
			must(t, spoil(d.Sandbox))
			d.StartDaemon()

			d.Expect(200, request("GET /healthz"))
			if body := d.Expect(503, request("GET /readyz")).Body; body != "unavailable\n" {
				t.Errorf("/readyz says %q", body)
			}
			d.Expect(503, auth(token))
			d.Expect(503, request("GET /v1/auth"))
			d.Expect(200, request("GET /metrics"))
			if s := d.Status(); !strings.Contains(s.Error, cause) || s.Digest != "" || s.Tokens != 0 {
				t.Errorf("the status is %+v", s)
			}
			d.AwaitLog("bad file")

			must(t, d.Write(string(good)))
			d.Expect(200, auth(token))
			d.Expect(200, request("GET /readyz"))
			must(t, spoil(d.Sandbox))
			d.Expect(503, auth(token))
			must(t, d.Write(string(good)))
			d.Costs(0, "a token that was warm before the gap", d.Asks(1, 200, token))
		})
	}
}

func TestStaleSocketIsReplaced(t *testing.T) {
	d := newDaemon(t)
	killed := d.StartDaemon()
	if _, err := d.Run("", "serve"); err == nil || !strings.Contains(err.Error(), "exit status 3") || !strings.Contains(err.Error(), "already listening") {
		t.Errorf("a second daemon: %v", err)
	}
	must(t, killed.Signal(syscall.SIGKILL))
	killed.Wait()
	_, err := os.Lstat(d.Socket)
	must(t, err)
	d.StartDaemon()
	d.Expect(200, request("GET /healthz"))
}

func TestSocketModeAndGroup(t *testing.T) {
	other := os.Getegid()
	if os.Geteuid() == 0 {
		other = 60001
	}
	for _, c := range []struct {
		flags []string
		mode  fs.FileMode
		gid   int
	}{
		{nil, 0o660, os.Getegid()},
		{[]string{"--socket-mode", "0600"}, 0o600, os.Getegid()},
		{[]string{"--socket-mode", "666", "--socket-group", fmt.Sprint(other)}, 0o666, other},
	} {
		d := newDaemon(t)
		mux := filepath.Join(d.Dir, "mux")
		d.StartDaemon(append(c.flags, "--saslauthd-socket", mux)...)
		d.Expect(200, request("GET /healthz"))
		for _, path := range []string{d.Socket, mux} {
			info, err := os.Lstat(path)
			must(t, err)
			if gid := int(info.Sys().(*syscall.Stat_t).Gid); info.Mode() != fs.ModeSocket|c.mode || gid != c.gid {
				t.Errorf("%v: %s has mode %v and group %d", c.flags, path, info.Mode(), gid)
			}
		}
	}
}
