package restart

import (
	"bytes"
	"io"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// A daemon is tokend under a supervisor.
type daemon struct {
	*rig.Host
	supervisor *rig.Supervisor
	process    *rig.Process
	token      string // of the id "ci"
}

// warmDaemon starts a daemon and gets its one token cached.
func warmDaemon(t *testing.T) *daemon {
	d := &daemon{Host: rig.NewHost(t)}
	d.token = d.Must("create", "ci")
	var err error
	d.supervisor, err = rig.NewSupervisor(d.Socket)
	rig.Must(t, err)
	t.Cleanup(d.supervisor.Close)
	d.start()
	t.Cleanup(d.stop)
	d.WantVerdict(d.token, http.StatusOK)
	d.wantHashes(1)
	return d
}

func (d *daemon) start(flags ...string) {
	d.T.Helper()
	process, err := d.supervisor.Start(d.Command(append([]string{"serve"}, flags...)...))
	rig.Must(d.T, err)
	d.process = process
	if d.supervisor.Stored != nil {
		d.T.Fatal("the daemon is ready, and the handover is still in the store")
	}
}

func (d *daemon) stop() {
	d.T.Helper()
	rig.Must(d.T, d.supervisor.Stop(d.process))
}

func (d *daemon) wantHashes(want float64) {
	d.T.Helper()
	metrics, err := d.Metrics()
	if got, ok := metrics["tokend_hashes_total"]; !ok || got != want {
		d.T.Fatalf("got %v hashes (%v), want %v", got, err, want)
	}
}

// wantStartLine stops the daemon, and checks that it logged one line about how it started.
func (d *daemon) wantStartLine(want string) {
	d.T.Helper()
	d.stop()
	if log := d.process.Log(); strings.Count(log, ` start"`) != 1 || !strings.Contains(log, want) {
		d.T.Errorf("want one line about the start, with %s:\n%s", want, log)
	}
}

func (d *daemon) handover() []byte {
	d.T.Helper()
	content, err := io.ReadAll(io.NewSectionReader(d.supervisor.Stored, 0, math.MaxInt32))
	rig.Must(d.T, err)
	return content
}

func TestRestartAndReloadCostNoHash(t *testing.T) {
	d := warmDaemon(t)
	for range 2 {
		d.stop()
		if bytes.Contains(d.handover(), []byte(d.token[len(d.token)-20:])) {
			t.Fatal("the handover holds the secret")
		}
		d.start()
		d.Must("reload")
		d.WantVerdict(d.token, http.StatusOK)
		d.wantHashes(0)
	}
	d.wantStartLine(`msg="warm start"`)
}

func TestEditsWhileTheDaemonIsDownHold(t *testing.T) {
	d := warmDaemon(t)
	tokens := make(map[string]string)
	for _, verb := range []string{"delete", "disable", "rotate"} {
		tokens[verb] = d.Must("create", verb)
		d.WantVerdict(tokens[verb], http.StatusOK)
	}
	d.stop()
	for verb := range tokens {
		d.Must(verb, verb)
	}
	d.start()
	d.WantVerdict(d.token, http.StatusOK)
	d.wantHashes(0)
	for _, token := range tokens {
		d.WantVerdict(token, http.StatusUnauthorized)
	}
}

func TestRestartDoesNotRefillABucket(t *testing.T) {
	d := warmDaemon(t)
	limited := d.Must("create", "limited", "--rate", "2/d")
	d.WantVerdict(limited, http.StatusOK)
	d.stop()
	d.start()
	d.WantVerdict(limited, http.StatusOK)
	d.WantVerdict(limited, http.StatusTooManyRequests)
}

func TestColdStarts(t *testing.T) {
	for name, restart := range map[string]func(*daemon){
		"after a crash that follows a warm start": func(d *daemon) {
			d.stop()
			d.start()
			rig.Must(d.T, d.process.Signal(syscall.SIGKILL))
			_ = d.supervisor.Stop(d.process) // it reports the signal
			d.start()
		},
		"after a flush":                    func(d *daemon) { d.Must("cache", "flush"); d.stop(); d.start() },
		"with the cache turned off":        func(d *daemon) { d.stop(); d.start("--no-cache") },
		"with the warm restart turned off": func(d *daemon) { d.stop(); d.start("--no-warm-restart") },
	} {
		t.Run(name, func(t *testing.T) {
			d := warmDaemon(t)
			restart(d)
			d.WantVerdict(d.token, http.StatusOK)
			d.wantHashes(1)
		})
	}
}

func TestNoWarmRestartLeavesNoHandover(t *testing.T) {
	d := warmDaemon(t)
	d.stop()
	d.start("--no-warm-restart")
	d.stop()
	if d.supervisor.Stored != nil {
		t.Error("the store holds a file")
	}
}

func TestBadHandoverGivesAColdStartAndOneLine(t *testing.T) {
	const allSeals = unix.F_SEAL_SEAL | unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_WRITE
	for name, replace := range map[string]func(t *testing.T, good []byte) *os.File{
		"empty":          func(t *testing.T, _ []byte) *os.File { return memfd(t, nil, allSeals) },
		"one byte short": func(t *testing.T, good []byte) *os.File { return memfd(t, good[:len(good)-1], allSeals) },
		"one byte long":  func(t *testing.T, good []byte) *os.File { return memfd(t, append(good, 0), allSeals) },
		"foreign":        func(t *testing.T, _ []byte) *os.File { return memfd(t, bytes.Repeat([]byte("text"), 100), allSeals) },
		"writable":       func(t *testing.T, good []byte) *os.File { return memfd(t, good, allSeals&^unix.F_SEAL_WRITE) },
		"a regular file": func(t *testing.T, good []byte) *os.File {
			path := filepath.Join(t.TempDir(), "handover")
			rig.Must(t, os.WriteFile(path, good, 0o600))
			f, err := os.Open(path)
			rig.Must(t, err)
			return f
		},
		"a pipe that never ends": func(t *testing.T, _ []byte) *os.File {
			r, w, err := os.Pipe()
			rig.Must(t, err)
			t.Cleanup(func() { w.Close() })
			return r
		},
	} {
		t.Run(name, func(t *testing.T) {
			d := warmDaemon(t)
			d.stop()
			defer d.supervisor.Stored.Close()
			d.supervisor.Stored = replace(t, d.handover())
			d.start()
			d.WantVerdict(d.token, http.StatusOK)
			d.wantHashes(1)
			d.wantStartLine(`level=WARN msg="cold start" cause=`)
		})
	}
}

func memfd(t *testing.T, content []byte, seals int) *os.File {
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	rig.Must(t, err)
	f := os.NewFile(uintptr(fd), "test")
	_, err = f.Write(content)
	rig.Must(t, err)
	_, err = unix.FcntlInt(f.Fd(), unix.F_ADD_SEALS, seals)
	rig.Must(t, err)
	return f
}

func TestFailedStartKeepsTheHandoverForTheNext(t *testing.T) {
	d := warmDaemon(t)
	d.stop()
	missing := filepath.Join(d.Dir, "missing.pem")
	if _, err := d.supervisor.Start(d.Command("serve", "--listen", "127.0.0.1:0", "--tls-cert", missing, "--tls-key", missing)); err == nil {
		t.Fatal("the daemon started without its certificate")
	}
	d.start()
	d.WantVerdict(d.token, http.StatusOK)
	d.wantHashes(0)
}
