package rig

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// Build compiles tokend into dir, as it is shipped, and returns the binary's
// path. The working directory must be inside the module.
func Build(dir string) (string, error) {
	binary := filepath.Join(dir, "tokend")
	cmd := exec.Command("go", "build", "-trimpath", "-o", binary, "github.com/tokend/tokend/cmd/tokend")
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building tokend: %w\n%s", err, out)
	}
	return binary, nil
}

// A Sandbox is a tokend binary with a scratch store, socket and state directory.
type Sandbox struct {
	Binary   string
	Dir      string
	File     string
	Socket   string
	StateDir string
}

// NewSandbox names the paths in dir, which must be short enough to hold a unix
// socket. It creates nothing.
func NewSandbox(binary, dir string) *Sandbox {
	return &Sandbox{
		Binary:   binary,
		Dir:      dir,
		File:     filepath.Join(dir, "token.shadow"),
		Socket:   filepath.Join(dir, "tokend.sock"),
		StateDir: filepath.Join(dir, "state"),
	}
}

// Command returns a tokend command whose every path lies in the sandbox.
func (s *Sandbox) Command(args ...string) *exec.Cmd {
	cmd := exec.Command(s.Binary, args...)
	cmd.Env = append(os.Environ(), "TOKEND_FILE="+s.File, "TOKEND_SOCKET="+s.Socket, "TOKEND_STATE_DIR="+s.StateDir, "TOKEND_JOURNAL_SOCKET=")
	return cmd
}

// Run runs a verb and returns its stdout without the last newline. The error
// wraps the *exec.ExitError and quotes stderr.
func (s *Sandbox) Run(stdin string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := s.Command(args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("tokend %s: %w: %s", strings.Join(args, " "), err, &stderr)
	}
	return strings.TrimSuffix(string(out), "\n"), err
}

// Serve starts the daemon and returns once its socket accepts connections.
func (s *Sandbox) Serve(flags ...string) (*Process, error) {
	p, err := Start(s.Command(append([]string{"serve"}, flags...)...), filepath.Join(s.Dir, "tokend.log"))
	if err != nil {
		return nil, err
	}
	if err := p.WaitListening("unix", s.Socket); err != nil {
		_ = p.Stop() // err already says what went wrong
		return nil, err
	}
	return p, nil
}

// Write replaces the store with text by a rename, as an outside program might.
func (s *Sandbox) Write(text string) error {
	if err := os.WriteFile(s.File+".new", []byte(text), 0o600); err != nil {
		return err
	}
	return os.Rename(s.File+".new", s.File)
}
