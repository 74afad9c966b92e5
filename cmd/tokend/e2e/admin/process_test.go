package admin

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

// beginCreate sends the headers of a create, and returns once the server waits for its body, "{}".
func (h *host) beginCreate() *rig.Conn {
	h.T.Helper()
	conn := h.Dial(h.adminSocket)
	reply, err := conn.Ask(rig.Request("POST /v1/tokens", "Authorization: Bearer "+h.token, "Content-Length: 2", "Expect: 100-continue"))
	if err != nil || reply.Status != 100 {
		h.T.Fatalf("got %v (%v), want 100", reply, err)
	}
	return conn
}

// viaShell has sh run script and then become cmd.
func viaShell(script string, cmd *exec.Cmd) *exec.Cmd {
	wrapped := exec.Command("sh", append([]string{"-c", script + `; exec "$@"`, "sh"}, cmd.Args...)...)
	wrapped.Env = cmd.Env
	return wrapped
}

func TestTheReplyIsThatOfShow(t *testing.T) {
	h, ctx := newHost(t), t.Context()
	h.startAdmin()
	daemon, verifier := h.StartDaemon(), client.New(h.Socket)
	defer verifier.Close()
	issued, err := h.issuer().Create(ctx, "cust-1", client.TokenFields{Scopes: []string{"read"}, Rate: new("9/d"), Meta: []byte(`{"a":"<é>"}`)})
	rig.Must(t, err)
	_, err = h.issuer().Rotate(ctx, "cust-1", time.Hour)
	rig.Must(t, err)
	for range 3 {
		_, err = verifier.Verify(ctx, "", issued.Secret, "read")
		rig.Must(t, err)
	}
	rig.Must(t, daemon.Stop()) // which saves the use

	reply, err := h.Dial(h.adminSocket).Ask(rig.Request("GET /v1/tokens/cust-1", "Authorization: Bearer "+h.token))
	rig.Must(t, err)
	var got, want map[string]any
	rig.Must(t, errors.Join(json.Unmarshal([]byte(reply.Body), &got), json.Unmarshal([]byte(h.Must("show", "cust-1", "--json")), &want)))
	delete(want, "created_by") // it may name an operator, so an issuer does not get it
	if !reflect.DeepEqual(got, want) || got["uses"] != 3.0 {
		t.Errorf("the API gives %v\nand show gives %v, of a token used 3 times", got, want)
	}
}

// The daemon never sees an issuer's requests, so it must not pass for unused.
func TestAnIssuersUseIsUnknown(t *testing.T) {
	h := newHost(t)
	h.Must("create", "idle", "--scheme", "sha256")
	saved := time.Now().Add(2 * time.Hour).UTC().Format(time.RFC3339) // both were created over an hour before
	rig.Must(t, os.MkdirAll(h.StateDir, 0o700))
	rig.Must(t, os.WriteFile(filepath.Join(h.StateDir, "last-use.json"), fmt.Appendf(nil, `{"version": 1, "file": %q, "saved": %q,
		"tokens": {"idle": {"since": "2001-01-01T00:00:00Z"}, "shop": {"since": "2001-01-01T00:00:00Z"}}}`, h.File, saved), 0o600))
	if unused := h.Must("list", "--unused", "1h"); !strings.Contains(unused, "idle") || strings.Contains(unused, "shop") {
		t.Errorf("want idle and not shop in:\n%s", unused)
	}
	if shown := h.Must("show", "shop", "--json"); !strings.Contains(shown, `"uses": null`) {
		t.Errorf("the issuer has a count of uses:\n%s", shown)
	}
}

func TestSIGTERMFinishesTheEditUnderWay(t *testing.T) {
	h := newHost(t)
	process := h.startAdmin()
	conn := h.beginCreate()
	rig.Must(t, shadow.Edit(t.Context(), h.File, func(*shadow.Draft) error { // holds the file lock
		rig.Must(t, errors.Join(conn.Send("{}"), process.Signal(syscall.SIGTERM)))
		rig.Eventually(t, "the socket to close", func() bool {
			_, err := os.Stat(h.adminSocket)
			return err != nil
		})
		return nil
	}))
	if reply, err := conn.Receive(); err != nil || reply.Status != 201 {
		t.Errorf("got %v (%v), want 201", reply, err)
	}
	rig.Must(t, process.Wait())
}

func TestTLSAndTheIssuersAddress(t *testing.T) {
	h := newHost(t, "--cidr", "127.0.0.1")
	cert, key := filepath.Join(h.Dir, "cert.pem"), filepath.Join(h.Dir, "key.pem")
	first, err := rig.WriteCertificate(cert, key)
	rig.Must(t, err)
	address, err := rig.FreePort()
	rig.Must(t, err)
	process := h.startAdmin("--admin-listen", address, "--tls-cert", cert, "--tls-key", key)
	create := func(c *client.Client) error {
		_, err := h.issuerOver(c).Create(t.Context(), "", client.TokenFields{})
		return err
	}
	trusts := func(config *tls.Config) bool { return create(client.NewTLS(address, config)) == nil }
	forbidden := func(err error) bool {
		refusal, ok := errors.AsType[*client.AdminError](err)
		return ok && refusal.Status == 403
	}

	rig.Must(t, create(client.NewTLS(address, first)))
	if !strings.Contains(process.Log(), "actor=shop peer=127.0.0.1:") {
		t.Errorf("the log does not name the caller:\n%s", process.Log())
	}
	if create(client.NewPlaintext(address)) == nil {
		t.Error("the TLS port takes plaintext")
	}
	if err := create(client.New(h.adminSocket)); !forbidden(err) {
		t.Errorf("over the unix socket, an issuer with ranges gets %v", err)
	}

	second, err := rig.WriteCertificate(cert, key)
	rig.Must(t, errors.Join(err, process.Signal(syscall.SIGHUP)))
	rig.Eventually(t, "the new certificate", func() bool { return trusts(second) })
	rig.Must(t, errors.Join(os.WriteFile(key, nil, 0o600), process.Signal(syscall.SIGHUP)))
	rig.Eventually(t, "the failed reload", func() bool { return strings.Contains(process.Log(), "keeping the old certificate") })
	if !trusts(second) {
		t.Error("a broken key has ended the certificate in use")
	}

	h.Must("set", "shop", "--cidr", "192.0.2.0/24")
	if err := create(client.NewTLS(address, second)); !forbidden(err) {
		t.Errorf("from outside its ranges, the issuer gets %v", err)
	}
}

func TestUnsafeSettingsAreRefused(t *testing.T) {
	h := newHost(t)
	t.Setenv("TOKEND_PLAINTEXT", "true") // the daemon's, which must not count here
	for want, flags := range map[string][]string{
		"is not loopback":                 {"--admin-listen", "192.0.2.1:9471"},
		"--admin-listen needs HOST:PORT":  {"--admin-listen", "9471"},
		"--tls-cert needs --admin-listen": {"--tls-cert", "a", "--tls-key", "b"},
		"--socket-mode must be":           {"--socket-mode", "rw"},
	} {
		_, err := h.Run("", append([]string{"admin", "--admin-socket", h.adminSocket}, flags...)...)
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 2 || !strings.Contains(err.Error(), want) {
			t.Errorf("%v gives %v, want exit status 2 and %q", flags, err, want)
		}
	}
}

func TestUnderSystemd(t *testing.T) {
	h := newHost(t)
	inherited := filepath.Join(h.Dir, "inherited.sock")
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: inherited})
	rig.Must(t, err)
	defer l.Close()
	socket, err := l.File()
	rig.Must(t, err)
	defer socket.Close()
	notices, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: filepath.Join(h.Dir, "notify")})
	rig.Must(t, err)
	defer notices.Close()
	rig.Must(t, notices.SetReadDeadline(time.Now().Add(time.Minute)))
	awaitNotice := func(want string) {
		t.Helper()
		for text, n := make([]byte, 256), 0; string(text[:n]) != want; {
			n, err = notices.Read(text)
			rig.Must(t, err)
		}
	}

	cmd := viaShell(`ulimit -S -c "$(ulimit -H -c)"; export LISTEN_PID=$$`, h.adminCommand())
	cmd.Env = append(cmd.Env, "LISTEN_FDS=1", "NOTIFY_SOCKET="+notices.LocalAddr().String(), "WATCHDOG_USEC=400000")
	cmd.ExtraFiles = []*os.File{socket}
	process := h.StartListening("admin", cmd, "unix", inherited)
	awaitNotice("READY=1")
	awaitNotice("WATCHDOG=1")
	_, err = h.issuerOver(client.New(inherited)).Create(t.Context(), "", client.TokenFields{})
	rig.Must(t, err)
	if _, err := os.Stat(h.adminSocket); err == nil {
		t.Error("it has opened a socket of its own too")
	}
	limits, err := os.ReadFile(fmt.Sprintf("/proc/%d/limits", process.Pid()))
	if err != nil || !regexp.MustCompile(`Max core file size +0 +0 `).Match(limits) {
		t.Errorf("it may dump its memory (%v):\n%s", err, limits)
	}

	rig.Must(t, process.Stop())
	awaitNotice("STOPPING=1")
	if _, err := os.Stat(inherited); err != nil {
		t.Errorf("it has removed systemd's socket: %v", err)
	}
}

func TestSlowClientsCannotFillTheListener(t *testing.T) {
	const connections = 8
	h := newHost(t)
	// 64 descriptors are kept for files, and 64 for connections that are being refused.
	process := h.StartListening("admin", viaShell(fmt.Sprint("ulimit -n ", 128+connections), h.adminCommand()), "unix", h.adminSocket)
	for admitted := 0; admitted < connections; {
		reply, err := h.Dial(h.adminSocket).Ask(rig.Request("POST /v1/tokens", "Content-Length: 2", "Expect: 100-continue"))
		rig.Must(t, err)
		if reply.Status == 100 { // and not 503, while the connection of WaitListening lingers
			admitted++
		}
	}
	issuer := h.issuer()
	rig.Eventually(t, "a create to get through", func() bool {
		time.Sleep(400 * time.Millisecond) // more refusals would crowd the eviction out of the log
		_, err := issuer.Create(t.Context(), "", client.TokenFields{})
		return err == nil
	})
	rig.Eventually(t, "the eviction in the log", func() bool { return strings.Contains(process.Log(), "evicted") })
}
