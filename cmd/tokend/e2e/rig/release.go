package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// The commits that have been released.
const (
	FirstRelease = "9c9e521"
	Release      = "cb1f48f" // the latest
)

// BuildRelease is [BuildCommit] for the latest release.
func BuildRelease(dir string) (string, error) { return BuildCommit(dir, Release) }

// BuildCommit writes the source of a commit into a new directory under dir,
// compiles it there, and returns the binary's path. It needs git and the
// repository's history.
func BuildCommit(dir, commit string) (string, error) {
	const script = `mkdir -p "$1" && cd "$(git rev-parse --show-toplevel)" && git archive -o "$1.tar" "$2" &&
		cd "$1" && tar -x -f "$1.tar" && go build -trimpath -buildvcs=false -o tokend ./cmd/tokend`
	source := filepath.Join(dir, commit)
	cmd := exec.Command("sh", "-c", script, "sh", source, commit)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building commit %s: %w\n%s", commit, err, out)
	}
	return filepath.Join(source, "tokend"), nil
}
