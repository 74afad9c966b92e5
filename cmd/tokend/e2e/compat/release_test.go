//go:build integration

package compat

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

var releaseBinary, releaseSource string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "tokend-release")
	if err == nil {
		defer os.RemoveAll(dir)
		releaseBinary, err = rig.BuildRelease(dir)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	releaseSource = filepath.Dir(releaseBinary)
	rig.Main(m)
}

// bothVersions returns the released binary and this tree's, which share one
// store, socket and state directory.
func bothVersions(t *testing.T) (released, current *rig.Host) {
	current = rig.NewHost(t)
	return current.With(releaseBinary), current
}

// output runs a program in dir, with the settings that tokend is built with.
func output(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOFLAGS=-trimpath -buildvcs=false")
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, &stderr)
	}
	return string(out)
}
