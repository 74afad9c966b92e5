//go:build integration

package integration

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// "make run" gives try.sh a relative path.
func TestTryPrintsCommandsThatWorkAnywhere(t *testing.T) {
	s := newSandbox(t)
	const checkout = "ann's $code"
	must(t, os.Mkdir(filepath.Join(s.Dir, checkout), 0o700))
	binary, err := os.ReadFile(rig.NewHost(t).Binary)
	must(t, err)
	must(t, os.Chmod(s.WriteFile(checkout+"/tokend", string(binary)), 0o700))

	cmd := s.command("sh", s.WriteFile("try.sh", example(t, "try.sh")), checkout+"/tokend")
	cmd.Env = append(cmd.Env, "TMPDIR="+checkout)
	try := s.Start("try", cmd)
	rig.Eventually(t, "the commands are printed", func() bool { return strings.Contains(try.Log(), "delete demo") })

	var commands []string
	for line := range strings.Lines(try.Log()) {
		if strings.HasPrefix(line, "  ") {
			commands = append(commands, line)
		}
	}
	if len(commands) != 2 {
		t.Fatalf("the commands are %q", commands)
	}
	paste := func(line string) string {
		cmd := s.command("sh", "-c", line)
		cmd.Dir = t.TempDir()
		return s.succeeds(cmd)
	}
	if out := paste(commands[0]); !strings.Contains(out, "HTTP/1.1 200") {
		t.Errorf("before the token is revoked: %s", out)
	}
	paste(commands[1])
	if out := paste(commands[0]); !strings.Contains(out, "HTTP/1.1 401") {
		t.Errorf("after the token is revoked: %s", out)
	}
}
