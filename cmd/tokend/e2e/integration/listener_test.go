package integration

import (
	"crypto/tls"
	"errors"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func TestTCPServesOnlyVerdictsAndProbes(t *testing.T) {
	s := newSandbox(t)
	token := s.Must("create", "ci")
	_, address := s.serveTCP()
	tcp, unix := endpoint{"tcp", address}, endpoint{"unix", s.Socket}

	for _, target := range []string{"/v1/auth", "/v1/envoy/-/", "/healthz", "/readyz"} {
		tcp.get(t, target, bearer(token)).want(t, 200)
	}
	c := client.NewPlaintext(address)
	defer c.Close()
	_, err := c.Verify(t.Context(), "", token)
	must(t, err)

	for target, method := range map[string]string{
		"/v1/status": "GET", "/metrics": "GET", "/v1/cache/flush": "POST", "/v1/cache/enable": "POST",
		"/v1/cache/disable": "POST",
	} {
		for _, prefix := range []string{"", "/", "/healthz/..", "http://localhost"} {
			tcp.send(t, method, prefix+target, "", bearer(token), contentLength("")).want(t, 404)
		}
		tcp.send(t, method, "/v1/envoy/-/../../.."+target, "", contentLength("")).want(t, 401)
		unix.send(t, method, target, "", contentLength("")).want(t, 200)
	}
}

// The test holds its port on loopback, so a daemon that goes on to bind it on every
// address fails there. Nothing listens beyond loopback, even if the check is broken.
func TestPublicAddressNeedsTLSOrPlaintext(t *testing.T) {
	s := newSandbox(t)
	held, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer held.Close()
	port := strconv.Itoa(held.Addr().(*net.TCPAddr).Port)
	s.writeCertificate()

	for _, host := range []string{"0.0.0.0", "", "::"} {
		for _, want := range []struct {
			flags []string
			code  int
			text  string
		}{
			{nil, 2, "give --tls-cert and --tls-key, or --plaintext"},
			{[]string{"--plaintext=false"}, 2, "not loopback"},
			{[]string{"--tls-cert", s.certPath()}, 2, "--tls-key"},
			{[]string{"--tls-cert", s.certPath(), "--tls-key", s.certPath()}, 3, "cannot load the TLS certificate"},
			{[]string{"--tls-cert", s.certPath(), "--tls-key", s.keyPath()}, 3, "address already in use"},
			{[]string{"--plaintext"}, 3, "address already in use"},
		} {
			cmd := s.Command(append([]string{"serve", "--listen", net.JoinHostPort(host, port)}, want.flags...)...)
			out, err := cmd.CombinedOutput()
			if cmd.ProcessState.ExitCode() != want.code || !strings.Contains(string(out), want.text) {
				t.Errorf("%s: got %v, %q; want exit %d and %q", cmd.Args[1:], err, out, want.code, want.text)
			}
		}
	}
}

func TestSIGHUPReloadsTheCertificate(t *testing.T) {
	s := newSandbox(t)
	token := s.Must("create", "ci")
	first := s.writeCertificate()
	daemon, address := s.serveTCP("--tls-cert", s.certPath(), "--tls-key", s.keyPath())

	verify := func(c *client.Client) error {
		defer c.Close()
		_, err := c.Verify(t.Context(), "", token)
		return err
	}
	must(t, verify(client.NewTLS(address, first)))
	if verify(client.NewPlaintext(address)) == nil {
		t.Error("the TLS port verified a token sent in plain text")
	}

	second := s.writeCertificate()
	must(t, verify(client.NewTLS(address, first)))
	must(t, daemon.Signal(syscall.SIGHUP))
	rig.Eventually(t, "the new certificate is served", func() bool {
		return verify(client.NewTLS(address, second)) == nil
	})
	if err := verify(client.NewTLS(address, first)); !errors.As(err, new(*tls.CertificateVerificationError)) {
		t.Errorf("a client that trusts only the old certificate got %v", err)
	}

	// A renewal that went wrong is logged, and leaves the last good pair in use.
	before := len(daemon.Log())
	s.WriteFile(filepath.Base(s.keyPath()), "not a key")
	must(t, daemon.Signal(syscall.SIGHUP))
	rig.Eventually(t, "the bad key is logged", func() bool { return strings.Contains(daemon.Log()[before:], "PEM") })
	must(t, verify(client.NewTLS(address, second)))
}

func TestSocketModeAndGroup(t *testing.T) {
	gid := os.Getgid()
	if os.Getuid() == 0 {
		gid = 1 // root may pick a group that a new file would not have anyway
	}
	group, err := user.LookupGroupId(strconv.Itoa(gid))
	must(t, err)
	s := newSandbox(t)
	s.StartDaemon("--socket-mode", "0620", "--socket-group", group.Name)
	endpoint{"unix", s.Socket}.get(t, "/healthz").want(t, 200)
	info, err := os.Stat(s.Socket)
	must(t, err)
	if got := int(info.Sys().(*syscall.Stat_t).Gid); info.Mode().Perm() != 0o620 || got != gid {
		t.Errorf("the socket is %v, with group %d", info.Mode(), got)
	}
}

func (s sandbox) certPath() string { return filepath.Join(s.Dir, "tls.crt") }
func (s sandbox) keyPath() string  { return filepath.Join(s.Dir, "tls.key") }

// writeCertificate writes a new self-signed pair for 127.0.0.1, and returns a client's
// configuration that trusts it alone.
func (s sandbox) writeCertificate() *tls.Config {
	s.T.Helper()
	config, err := rig.WriteCertificate(s.certPath(), s.keyPath())
	must(s.T, err)
	return config
}
