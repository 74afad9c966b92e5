package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestImportShowsProgressOnATerminalsStderr(t *testing.T) {
	dir := t.TempDir()
	for _, task := range []string{"hashing secrets", "comparing secrets"} {
		var stdout strings.Builder
		cmd := tokendIn(dir, "", "import", "testdata/import/userlist.txt", "--from", "pgbouncer", "--argon2-memory", "64")
		cmd.Stdout = &stdout
		screen := startOnConsole(t, cmd).typeText("")
		if err := cmd.Wait(); err != nil || !strings.Contains(screen, task) || strings.Contains(stdout.String(), task) {
			t.Errorf("%v, stdout %q, and the screen shows %q", err, stdout.String(), screen)
		}
	}
}

// The page's transcripts run in order, against one store.
func TestMovingInPageShowsWhatHappens(t *testing.T) {
	page, err := os.ReadFile("../../docs/moving-in.md")
	if err != nil {
		t.Fatal(err)
	}
	steps := regexp.MustCompile("(?m)^\\$ (.*)\n((?:[^$`].*\n)*)").FindAllStringSubmatch(string(page), -1)
	if len(steps) == 0 {
		t.Fatal("the page has no transcript")
	}
	env := append(scratchEnv(t.TempDir()), "PATH="+filepath.Dir(binary)+":"+os.Getenv("PATH"))
	for _, step := range steps {
		cmd := exec.Command("/bin/sh", "-c", step[1])
		cmd.Dir, cmd.Env = "testdata/import", env
		if out, err := cmd.CombinedOutput(); string(out) != step[2] {
			t.Errorf("$ %s\ngot (%v)\n%swant\n%s", step[1], err, out, step[2])
		}
	}
}
