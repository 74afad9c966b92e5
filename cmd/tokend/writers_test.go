package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/gofrs/flock"
)

// tokendIn returns a command whose every path lies in dir.
func tokendIn(dir, stdin string, args ...string) *exec.Cmd {
	cmd := exec.Command(binary, args...)
	cmd.Env, cmd.Stdin = append(os.Environ(), scratchEnv(dir)...), strings.NewReader(stdin)
	return cmd
}

// succeed returns the output of a command that must exit 0.
func succeed(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Errorf("%q: %v\n%s", cmd.Args[1:], err, out)
	}
	return string(out)
}

func TestTwentyCreatesAtOnceLeaveTwentyTokens(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	tokens := make([]string, 20)
	var writers sync.WaitGroup
	for i := range tokens {
		writers.Go(func() { tokens[i] = succeed(t, tokendIn(dir, "", "create", fmt.Sprint(i), "--scheme", "sha256")) })
	}
	writers.Wait()
	for i, token := range tokens {
		succeed(t, tokendIn(dir, token, "verify", fmt.Sprint(i), "--offline"))
	}
}

func TestOfManySetsAtOnceOneChanges(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	outcomes := make([]string, 8)
	var writers sync.WaitGroup
	for i := range outcomes {
		writers.Go(func() {
			outcomes[i] = succeed(t, tokendIn(dir, "hunter2", "set", "ci", "--secret-stdin", "--argon2-memory", "1024"))
		})
	}
	writers.Wait()
	if strings.Count(strings.Join(outcomes, ""), "unchanged") != len(outcomes)-1 {
		t.Errorf("outcomes %q, want one change", outcomes)
	}
}

func TestRootsEditLeavesTheOwnerAbleToEdit(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("acting as two users needs root")
	}
	t.Parallel()
	const uid, gid = 54321, 54322
	dir, err := os.MkdirTemp("", "tokend-owner-") // t.TempDir's parent shuts other users out
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	store := filepath.Join(dir, "token.shadow")
	// Root makes the store and its lock, hands only the store over, and edits it.
	succeed(t, tokendIn(dir, "", "init"))
	if err := errors.Join(os.Chown(dir, uid, gid), os.Chown(store, uid, gid), os.Chmod(store, 0o600)); err != nil {
		t.Fatal(err)
	}
	succeed(t, tokendIn(dir, "", "create", "roots", "--scheme", "sha256"))

	for _, path := range []string{store, store + ".lock"} {
		var st syscall.Stat_t
		if err := syscall.Stat(path, &st); err != nil || st.Uid != uid || st.Gid != gid || st.Mode&0o777 != 0o600 {
			t.Errorf("%s: %v, owner %d:%d, mode %o", path, err, st.Uid, st.Gid, st.Mode)
		}
	}
	asOwner := tokendIn(dir, "", "delete", "roots")
	asOwner.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: gid}}
	succeed(t, asOwner)
}

func TestALockTimeoutExits3(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	lock := flock.New(filepath.Join(dir, "token.shadow.lock"))
	if err := lock.Lock(); err != nil {
		t.Fatal(err)
	}
	defer lock.Close()
	cmd := tokendIn(dir, "", "create", "ci", "--scheme", "sha256")
	out, _ := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != exitFailed || !strings.Contains(string(out), "cannot lock") || strings.Contains(string(out), "tkd_") {
		t.Errorf("%v: %s", cmd.ProcessState, out)
	}
}
