//go:build integration

package integration

import (
	"strings"
	"testing"
)

func TestPythonExample(t *testing.T) {
	s := newSandbox(t)
	token := s.Must("create", "ci", "--scope", "deploy")
	daemon := s.StartDaemon()
	script := s.WriteFile("verify.py", example(t, "verify.py", docSocket, s.Socket))

	check := func(secret, scope string, code int, output string) {
		t.Helper()
		cmd := s.command("python3", script, scope)
		cmd.Stdin = strings.NewReader(secret + "\n")
		out, err := cmd.CombinedOutput()
		if cmd.ProcessState.ExitCode() != code || !strings.HasPrefix(string(out), output) {
			t.Errorf("got %v, %q; want exit %d, %q", err, out, code, output)
		}
	}
	check(token, "deploy", 0, "ci\n")
	check(token, "admin", 1, "refused: scope\n")
	check("wrong", "deploy", 1, "refused: invalid\n")
	s.breakStore()
	check(token, "deploy", 3, "could not check: tokend answered 503")
	must(t, daemon.Stop())
	check(token, "deploy", 3, "could not check")
}

func TestPythonClient(t *testing.T) {
	through(t, shortConfigs, func(t *testing.T, s *stack) {
		s.setService(whoami)
		call := func() string {
			cmd := s.command("python3", "-c", testdata(t, "client.py"), "http://"+s.proxy.address+"/")
			cmd.Stdin = strings.NewReader(s.plain)
			return s.succeeds(cmd)
		}
		if got := call(); got != "plain\nplain" {
			t.Errorf("with a valid token: %q", got)
		}
		s.Must("disable", "plain")
		if got := call(); got != "401 disabled\n401 disabled" {
			t.Errorf("with a disabled token: %q", got)
		}
	})
}
