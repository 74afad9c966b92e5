package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Release is the commit of the latest release.
const Release = "cb1f48f"

// ExportRelease writes the source of the latest release into a new directory
// under dir, and returns its path. It needs git and the repository's history.
func ExportRelease(dir string) (string, error) {
	source := filepath.Join(dir, "release")
	if err := os.MkdirAll(source, 0o755); err != nil {
		return "", err
	}
	const script = `cd "$(git rev-parse --show-toplevel)" && git archive -o "$1.tar" "$2" && tar -x -f "$1.tar" -C "$1"`
	if out, err := exec.Command("sh", "-c", script, "sh", source, Release).CombinedOutput(); err != nil {
		return "", fmt.Errorf("exporting the release %s: %w\n%s", Release, err, out)
	}
	return source, nil
}

// BuildRelease compiles the latest release under dir, and returns the binary's path.
func BuildRelease(dir string) (string, error) {
	source, err := ExportRelease(dir)
	if err != nil {
		return "", err
	}
	binary := filepath.Join(source, "tokend")
	cmd := exec.Command("go", "build", "-trimpath", "-buildvcs=false", "-o", binary, "./cmd/tokend")
	cmd.Dir, cmd.Env = source, append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building the release %s: %w\n%s", Release, err, out)
	}
	return binary, nil
}
