package rig

import (
	"fmt"
	"os"
	"sync"
	"testing"
)

var buildDir string

var buildOnce = sync.OnceValues(func() (string, error) { return Build(buildDir) })

// Main is the TestMain of a package that uses [TestSandbox].
func Main(m *testing.M) {
	var err error
	if buildDir, err = os.MkdirTemp("", "tokend-build"); err == nil {
		err = os.Chmod(buildDir, 0o711) // for tests that run the binary as another user
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	defer os.RemoveAll(buildDir)
	m.Run()
}

// TestSandbox returns a sandbox that is removed when the test ends. All share one binary.
func TestSandbox(t testing.TB) *Sandbox {
	t.Helper()
	binary, err := buildOnce()
	Must(t, err)
	dir, err := os.MkdirTemp("", "tokend") // t.TempDir can be too long for a socket
	Must(t, err)
	t.Cleanup(func() { Must(t, os.RemoveAll(dir)) })
	return NewSandbox(binary, dir)
}

// Must ends the test if there is an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
