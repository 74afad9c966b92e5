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

// root is the top of this tree.
const root = "../../../.."

// A release is a released commit, with its source and its binary.
type release struct{ commit, source, binary string }

var first, latest = &release{commit: rig.FirstRelease}, &release{commit: rig.Release}

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "tokend-release")
	defer os.RemoveAll(dir)
	for _, r := range []*release{first, latest} {
		if err == nil {
			r.binary, err = rig.BuildCommit(dir, r.commit)
			r.source = filepath.Dir(r.binary)
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	rig.Main(m)
}

// forEachRelease runs test once for each release.
func forEachRelease(t *testing.T, test func(*testing.T, *release)) {
	for _, r := range []*release{first, latest} {
		t.Run(r.commit, func(t *testing.T) { test(t, r) })
	}
}

// bothVersions returns the released binary and this tree's, which share one
// store, socket and state directory.
func (r *release) bothVersions(t *testing.T) (released, current *rig.Host) {
	current = rig.NewHost(t)
	return current.With(r.binary), current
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
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return string(out)
}

func readFile(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	rig.Must(t, err)
	return string(text)
}
