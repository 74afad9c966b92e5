package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// strace makes the real system call fail, and only for the store's directory.
func TestATokenIsPrintedThoughTheDirectorySyncFails(t *testing.T) {
	if err := exec.Command("strace", "-o", os.DevNull, "true").Run(); err != nil {
		t.Skip("strace is missing, or cannot trace here:", err)
	}
	dir := t.TempDir()
	succeed(t, tokendIn(dir, "", "create", "first")) // a new history would need the sync too
	for _, verb := range []string{"create", "rotate"} {
		var stderr strings.Builder
		cmd := exec.Command("strace", "-f", "-o", os.DevNull, "-P", dir, "-e", "inject=fsync:error=EIO", binary, verb, "ci", "--scheme", "sha256")
		cmd.Env, cmd.Stderr = append(os.Environ(), scratchEnv(dir)...), &stderr
		token, _ := cmd.Output()
		if cmd.ProcessState.ExitCode() != exitFailed || !strings.Contains(stderr.String(), "input/output error") {
			t.Errorf("%s: %v: %s", verb, cmd.ProcessState, &stderr)
		}
		succeed(t, tokendIn(dir, string(token), "verify", "ci", "--offline"))
	}
}

func TestAStoredTokenIsPrintedDespiteAnError(t *testing.T) {
	t.Setenv("TOKEND_JOURNAL_SOCKET", "")
	for _, c := range []struct {
		err      error
		exitCode int
		warning  string
	}{
		{fmt.Errorf("the file was replaced, but %w", lockfile.ErrNotSynced), exitFailed, ""},
		{&manage.UnconfirmedError{Hosts: []string{"web2"}}, exitUnconfirmed, ""},
		{&manage.UnconfirmedError{Hosts: []string{"web2"}, AddOnly: true}, 0, "web2"},
	} {
		m := manage.New(manage.File(filepath.Join(t.TempDir(), "token.shadow")))
		result, err := m.Create(t.Context(), manage.CreateOptions{ID: "ci", Hashing: manage.Hashing{Scheme: manage.SHA256}})
		if err != nil {
			t.Fatal(err)
		}
		stdout, stderr := redirect(t, &os.Stdout), redirect(t, &os.Stderr)
		ctx := cli.NewContext(newApp(), nil, nil)
		err = finishEdit(ctx, result, c.err, func(r manage.Result) error { return printNewToken(ctx, r) })
		if out, warnings := stdout(), stderr(); out != string(result.Secret)+"\n" || !strings.Contains(warnings, c.warning) || exitCode(err) != c.exitCode {
			t.Errorf("%v: printed %d bytes and %q, exit code %d", c.err, len(out), warnings, exitCode(err))
		}
	}
}

// redirect replaces a standard stream until the function that returns its text is called.
func redirect(t *testing.T, stream **os.File) (text func() string) {
	f, err := os.Create(filepath.Join(t.TempDir(), "stream"))
	if err != nil {
		t.Fatal(err)
	}
	original := *stream
	*stream = f
	return func() string {
		*stream = original
		f.Close()
		data, _ := os.ReadFile(f.Name())
		return string(data)
	}
}

func TestARepeatedRevocationIsStillUnconfirmed(t *testing.T) {
	if code := exitCode(errors.Join(shadow.NoSuchID("ci"), &manage.UnconfirmedError{})); code != exitUnconfirmed {
		t.Errorf("exit code %d", code)
	}
}
