package integration

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func (s sandbox) serveSASL(flags ...string) endpoint {
	s.T.Helper()
	e := endpoint{"unix", filepath.Join(s.Dir, "saslauthd.sock")}
	must(s.T, s.StartDaemon(append(flags, "--saslauthd-socket", e.address)...).WaitListening(e.network, e.address))
	return e
}

func counted(fields ...string) []byte {
	var b []byte
	for _, field := range fields {
		b = append(binary.BigEndian.AppendUint16(b, uint16(len(field))), field...)
	}
	return b
}

// login returns the text of the reply, which must be all that is sent before a clean end.
func (e endpoint) login(t *testing.T, fields ...string) string {
	t.Helper()
	conn := e.dial(t)
	defer conn.Close()
	_, err := conn.Write(counted(fields...))
	must(t, err)
	reply, err := io.ReadAll(conn)
	must(t, err)
	if len(reply) < 2 || int(binary.BigEndian.Uint16(reply)) != len(reply)-2 {
		t.Fatalf("the reply is %q", reply)
	}
	return string(reply[2:])
}

func TestSASLVerdicts(t *testing.T) {
	s := newSandbox(t)
	ann := s.Must("create", "ann", "--scope", "smtp,imap")
	web := s.Must("create", "web")
	off := s.Must("create", "off", "--scope", "smtp")
	s.Must("disable", "off")
	s.createWithSecret("bob@example.org", "caf\xe9: au lait", "--scope", "smtp")
	socket := s.serveSASL("--guess-rate", "1")

	check := func(want string, fields ...string) {
		t.Helper()
		if got := socket.login(t, fields...); got != want {
			t.Errorf("%q for %q: got %q, want %q", fields[0], fields[2], got, want)
		}
	}
	check("OK", "ann", ann, "smtp", "")
	check("OK", "ann", ann, "smtp", "", "192.0.2.1;25")
	check("OK", "bob", "caf\xe9: au lait", "smtp", "example.org")
	check("OK", "bob@example.org", "caf\xe9: au lait", "smtp", "")
	check("NO invalid", "bob", "caf\xe9: au lait", "smtp", "")
	check("NO invalid", "ann", ann, "smtp", "example.org")
	check("NO invalid", "web", ann, "smtp", "")
	check("NO invalid", "ann\x00", ann, "smtp", "")
	check("NO invalid", "ann", "", "smtp", "")
	check("NO scope", "ann", ann, "ldap", "")
	check("NO scope", "web", web, "smtp", "")
	check("NO disabled", "off", off, "smtp", "")

	// No spelling of a service stands for "no scope needed", or for a list.
	for _, service := range []string{"", "-", " ", ",", "smtp,imap", "SMTP", "smtp\x00"} {
		if got := socket.login(t, "ann", ann, service, ""); !strings.HasPrefix(got, "NO ") {
			t.Errorf("service %q: got %q", service, got)
		}
	}

	s.Must("revoke", "ann")
	check("NO invalid", "ann", ann, "smtp", "")
	s.exhaustGuessBudget(func(id, secret string) bool { return socket.login(t, id, secret, "smtp", "") == "" })
	s.breakStore()
	check("", "web", web, "smtp", "")
}

func TestSASLDropsBadRequests(t *testing.T) {
	t.Parallel() // it waits for the daemon's read timeout
	s := newSandbox(t)
	token := s.Must("create", "ann", "--scope", "smtp")
	socket := s.serveSASL()
	whole := counted("ann", token, "smtp", "")

	send := func(request []byte) *net.UnixConn {
		conn := socket.dial(t).(*net.UnixConn)
		_, err := conn.Write(request)
		must(t, err)
		return conn
	}
	othersAreServed := func() {
		t.Helper()
		if got := socket.login(t, "ann", token, "smtp", ""); got != "OK" {
			t.Errorf("a good request got %q", got)
		}
	}
	isDropped := func(kind string, conn net.Conn) {
		t.Helper()
		if reply, err := io.ReadAll(conn); len(reply) > 0 || err != nil && !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("%s request: got %q, %v", kind, reply, err)
		}
		othersAreServed()
	}

	var stalled []net.Conn
	for n := range whole {
		stalled = append(stalled, send(whole[:n]))
		truncated := send(whole[:n])
		must(t, truncated.CloseWrite())
		isDropped("a truncated", truncated)
	}
	isDropped("an oversized", send(counted("ann", strings.Repeat("x", 1025), "smtp", "")))
	isDropped("an oversized", send([]byte{0xff, 0xff}))
	isDropped("an HTTP", send([]byte("GET /v1/status HTTP/1.1\r\nHost: tokend\r\n\r\n")))
	for _, conn := range stalled {
		isDropped("a stalled", conn)
	}
}
