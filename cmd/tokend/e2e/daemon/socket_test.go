package daemon

import (
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/tokend/tokend/api"
)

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
	d.want(200, request("GET /healthz"))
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
	d.want(200, request("GET /healthz"))
}

func TestStoppingLeavesASuccessorsSocket(t *testing.T) {
	d := newDaemon(t)
	stopFirst := d.serve(api.Config{})
	must(t, os.Remove(d.Socket))
	stopSecond := d.serve(api.Config{})
	stopFirst()
	d.want(200, request("GET /healthz"))
	stopSecond()
	if _, err := os.Lstat(d.Socket); err == nil {
		t.Error("the socket outlives its daemon")
	}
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
		d.want(200, request("GET /healthz"))
		for _, path := range []string{d.Socket, mux} {
			info, err := os.Lstat(path)
			must(t, err)
			if gid := int(info.Sys().(*syscall.Stat_t).Gid); info.Mode() != fs.ModeSocket|c.mode || gid != c.gid {
				t.Errorf("%v: %s has mode %v and group %d", c.flags, path, info.Mode(), gid)
			}
		}
	}
}
