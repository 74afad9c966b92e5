//go:build integration

package integration

import (
	"encoding/base64"
	"strings"
	"testing"
)

func TestTestsaslauthd(t *testing.T) {
	s := newSandbox(t)
	ann := s.run("create", "ann", "--scope", "smtp")
	bob := s.run("create", "bob@example.org", "--scope", "smtp,imap")
	off := s.run("create", "off", "--scope", "smtp")
	s.run("disable", "off")
	socket := s.serveSASL()

	for _, c := range []struct{ login, realm, password, service, want string }{
		{"ann", "", ann, "smtp", "OK"},
		{"bob", "example.org", bob, "imap", "OK"},
		{"ann", "", "wrong", "smtp", "NO"},
		{"ann", "", bob, "smtp", "NO"},
		{"ann", "", ann, "imap", "NO"},
		{"off", "", off, "smtp", "NO"},
	} {
		// testsaslauthd takes a password only as an argument.
		out, err := s.command("testsaslauthd", "-f", socket.address, "-u", c.login, "-r", c.realm, "-p", c.password, "-s", c.service).CombinedOutput()
		if !strings.HasPrefix(string(out), "0: "+c.want) || (err == nil) != (c.want == "OK") {
			t.Errorf("%s for %s: got %v, %q; want %s", c.login, c.service, err, out, c.want)
		}
	}
}

// sasl-sample-server checks a PLAIN login through libsasl2, as Postfix does.
func TestCyrusLibrary(t *testing.T) {
	s := newSandbox(t)
	ann := s.run("create", "ann", "--scope", "smtp")
	bob := s.run("create", "bob@example.org", "--scope", "smtp")
	s.write("sample.conf", example(t, "smtpd.conf", "/run/tokend/saslauthd.sock", s.serveSASL().address))

	for _, c := range []struct {
		login, password, service, realm string
		accepted                        bool
	}{
		{"ann", ann, "smtp", "", true},
		{"bob@example.org", bob, "smtp", "", true},
		{"bob", bob, "smtp", "example.org", true},
		{"bob", bob, "smtp", "", false},
		{"ann", ann, "smtp", "example.org", false},
		{"ann", "wrong", "smtp", "", false},
		{"ann", ann, "imap", "", false},
	} {
		cmd := s.command("sasl-sample-server", "-s", c.service, "-d", "localhost")
		if c.realm != "" {
			cmd.Args = append(cmd.Args, "-u", c.realm)
		}
		cmd.Env = append(cmd.Env, "SASL_CONF_PATH="+s.Dir)
		cmd.Stdin = strings.NewReader("C: " + base64.StdEncoding.EncodeToString([]byte("PLAIN\x00\x00"+c.login+"\x00"+c.password)) + "\n")
		out, _ := cmd.CombinedOutput() // it fails either way, at the end of its input
		want := map[bool]string{true: "Negotiation complete", false: "authentication failure"}[c.accepted]
		if !strings.Contains(string(out), want) {
			t.Errorf("%s in realm %q for %s: want %q, got\n%s", c.login, c.realm, c.service, want, out)
		}
	}
}
