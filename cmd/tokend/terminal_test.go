package main

import (
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"
)

// A console is a terminal with a command running on it.
type console struct {
	t      *testing.T
	master *os.File
}

func startOnConsole(t *testing.T, cmd *exec.Cmd) console {
	cmd.Stdin = nil
	master, err := pty.Start(cmd)
	if err != nil {
		t.Fatal(err)
	}
	stop := time.AfterFunc(time.Minute, func() { cmd.Process.Kill() })
	t.Cleanup(func() {
		stop.Stop()
		master.Close()
	})
	return console{t, master}
}

func (c console) echoes() bool {
	state, err := unix.IoctlGetTermios(int(c.master.Fd()), unix.TCGETS)
	if err != nil {
		c.t.Fatal(err)
	}
	return state.Lflag&unix.ECHO != 0
}

// typeHidden types text once the echo is off, and returns all that the screen then shows.
func (c console) typeHidden(text string) string {
	for deadline := time.Now().Add(time.Minute); c.echoes(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			c.t.Fatal("the echo stays on")
		}
	}
	return c.typeText(text)
}

func (c console) typeText(text string) string {
	if _, err := c.master.WriteString(text); err != nil {
		c.t.Fatal(err)
	}
	screen, _ := io.ReadAll(c.master) // it ends with an error when the command does
	return string(screen)
}

func TestThePromptHidesTheSecret(t *testing.T) {
	dir := t.TempDir()
	succeed(t, tokendIn(dir, "hunter2", "create", "ci", "--secret-stdin", "--argon2-memory", "64"))
	cmd := tokendIn(dir, "", "verify", "ci", "--offline")
	screen := startOnConsole(t, cmd).typeHidden("hunter2\n")
	if err := cmd.Wait(); err != nil || strings.Contains(screen, "hunter2") || !strings.Contains(screen, "accepted: ci") {
		t.Errorf("%v, and the screen shows %q", err, screen)
	}
}

func TestInterruptingThePromptRestoresTheEcho(t *testing.T) {
	cmd := tokendIn(t.TempDir(), "", "verify", "ci", "--offline")
	c := startOnConsole(t, cmd)
	screen := c.typeHidden("hun\x03")
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != exitFailed || !c.echoes() {
		t.Errorf("%v, echo %v, and the screen shows %q", err, c.echoes(), screen)
	}
}

func TestEditOffersAnotherTry(t *testing.T) {
	dir := t.TempDir()
	succeed(t, tokendIn(dir, "", "create", "ci", "--scheme", "sha256", "--comment", "first"))
	cmd := tokendIn(dir, "", "edit")
	// The first run makes a typo, and the second fixes it.
	cmd.Env = append(cmd.Env, `EDITOR=sed -i -e 's/"typo": "first"/"comment": "second"/; t' -e s/comment/typo/`)
	screen := startOnConsole(t, cmd).typeText("y\n")
	if err := cmd.Wait(); err != nil || !strings.Contains(screen, `"typo": unknown field`) {
		t.Errorf("%v, and the screen shows %q", err, screen)
	}
	if shown := succeed(t, tokendIn(dir, "", "show", "ci")); !strings.Contains(shown, "second") {
		t.Errorf("the edit was lost:\n%s", shown)
	}
}
