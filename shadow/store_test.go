package shadow_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

func wantLog(t *testing.T, log *logbook, lines ...string) {
	t.Helper()
	if got, want := strings.TrimSpace(log.take()), strings.Join(lines, "\n"); got != want {
		t.Errorf("the log has\n%s\nwant\n%s", got, want)
	}
}

// wantSnapshotAfter asks for a snapshot, and checks how long that takes on a synctest clock.
func wantSnapshotAfter(ctx context.Context, t *testing.T, store *shadow.Store, wait time.Duration) error {
	t.Helper()
	start := time.Now()
	_, err := store.Snapshot(ctx)
	if took := time.Since(start); took < wait || took > wait+2*time.Millisecond {
		t.Errorf("Snapshot took %v, want %v", took, wait)
	}
	return err
}

func TestRewriteWithinTheGraceGoesUnnoticed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log logbook
		text := file(`"a": ` + plain)
		path := saved(t, text)
		store := openUnwatched(t, path, log.options())
		log.take()

		must(t, os.Truncate(path, 0))
		time.AfterFunc(241*time.Millisecond, func() { replaceFile(t, path, text) })
		must(t, wantSnapshotAfter(t.Context(), t, store, 241*time.Millisecond))
		time.Sleep(time.Second)
		wantLog(t, &log)
	})
}

func TestBadFileIsUnavailableUntilFixed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log logbook
		text := file(`"a": ` + plain)
		path := saved(t, text)
		store := openUnwatched(t, path, log.options())
		verifier := verifycache.New(store, verifycache.Options{})
		wantVerdict(t, verifier, "a", "password", verifycache.Accepted)
		log.take()

		replaceFile(t, path, "")
		impatient, cancel := context.WithTimeout(t.Context(), 101*time.Millisecond)
		defer cancel()
		wantError(t, wantSnapshotAfter(impatient, t, store, 101*time.Millisecond), "empty")
		wantError(t, wantSnapshotAfter(t.Context(), t, store, 149*time.Millisecond), "empty") // the rest of 250 ms
		wantError(t, wantSnapshotAfter(t.Context(), t, store, 0), "empty")
		time.Sleep(time.Minute)
		wantVerdict(t, verifier, "a", "password", verifycache.Unavailable)
		wantLog(t, &log, `level=ERROR msg="bad file; every request is refused as unavailable" error="`+path+`: the file is empty"`)
		if status := store.Status(); status.Err == nil || status.LastGood.Len() != 1 {
			t.Errorf("the status is %+v", status)
		}

		replaceFile(t, path, text)
		wantVerdict(t, verifier, "a", "password", verifycache.Accepted)
		wantLog(t, &log, `level=INFO msg="the file is good again"`)
		if hashes := verifier.Stats().Hashes; hashes != 1 {
			t.Errorf("%d hashes: the cache did not outlive the gap", hashes)
		}
	})
}

func TestStoreFromMissingFileToClose(t *testing.T) {
	t.Chdir(t.TempDir())
	store, err := shadow.Open("token.shadow", shadow.Options{})
	must(t, err)
	if status := store.Status(); !errors.Is(status.Err, os.ErrNotExist) || status.LastGood.Len() != 0 || !status.LoadedAt.IsZero() {
		t.Errorf("the status is %+v", status)
	}
	replaceFile(t, "token.shadow", noTokens)
	t.Chdir(t.TempDir()) // the path must keep its meaning
	settle(t, store)

	must(t, errors.Join(store.Close(), store.Close()))
	store.Reload()
	_, err = store.Snapshot(t.Context())
	wantError(t, err, "closed")
}

func TestProxmoxFileNeedsItsOption(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := saved(t, expand(proxmox))
		_, err := openUnwatched(t, path, shadow.Options{}).Snapshot(t.Context())
		wantIs(t, err, shadow.ErrProxmox)
		wantError(t, err, "--proxmox-secrets-only")
		wantError(t, err, "tokend import")

		verifier := verifycache.New(openUnwatched(t, path, shadow.Options{ProxmoxSecretsOnly: true}), verifycache.Options{})
		wantVerdict(t, verifier, "root@pam!old", "password", verifycache.Accepted)
		replaceFile(t, path, "null")
		wantVerdict(t, verifier, "root@pam!old", "password", verifycache.Invalid)
	})
}

func TestChangesAreAnnouncedAndLogged(t *testing.T) {
	const locked = `"locked": {"hash": "SHA1", "disabeld": true}`
	var log logbook
	path := saved(t, file(`"edited": `+plain, `"gone": `+plain, locked, `"same": `+plain, `"spoilt": {"key": "KEY1", "hash": "SHA256"}`))
	store := openUnwatched(t, path, log.options())
	wantLog(t, &log,
		`level=INFO msg="file loaded" tokens=5`,
		`level=WARN msg="entry locked" id=locked cause="\"disabeld\": unknown field"`)
	var announced []string
	store.OnChange(func(changes []shadow.Change) {
		for _, c := range changes {
			announced = append(announced, c.ID)
		}
	})

	text := file(`"edited": {"key": "KEY2", "hash": "SHA256", "scopes": ["a", "b"], "disabled": true}`, locked,
		`"same": {"hash":"SHA1","disabled":false}`, `"spoilt": {"key": "KEY1", "hash": "SHA256"}`, `"twin": {"key": "KEY1", "hash": "SHA256"}`)
	for range 2 { // the same bytes again are no change
		replaceFile(t, path, text)
		store.Reload()
	}
	wantLog(t, &log,
		`level=INFO msg="file loaded" tokens=5`,
		`level=INFO msg="token changed" id=edited fields=secret,scopes,disabled scopes="a b" disabled=true`,
		`level=INFO msg="token removed" id=gone`,
		`level=INFO msg="token changed" id=spoilt fields=locked scopes="" disabled=false`,
		`level=INFO msg="token added" id=twin scopes=""`,
		`level=WARN msg="entry locked" id=spoilt cause="it shares a KEY with \"twin\""`,
		`level=WARN msg="entry locked" id=twin cause="it shares a KEY with \"spoilt\""`)
	if reloads := store.Status().Reloads; reloads != 1 || !slices.Equal(announced, []string{"edited", "gone", "spoilt", "twin"}) {
		t.Errorf("%d reloads announced %q", reloads, announced)
	}
}

func TestMountPoint(t *testing.T) {
	const variable = "SHADOW_TEST_HAS_OWN_MOUNTS"
	if os.Getenv(variable) == "" {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), variable+"=1")
		child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS} // Go also makes its mounts private
		switch output, err := child.CombinedOutput(); {
		case child.Process == nil || bytes.Contains(output, []byte("--- SKIP")):
			t.Skipf("this needs the right to mount: %v\n%s", err, output)
		case err != nil:
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}

	var log logbook
	text := file(`"a": ` + plain)
	path := saved(t, text)
	store := openUnwatched(t, path, log.options())
	wantLog(t, &log, `level=INFO msg="file loaded" tokens=1`)
	if err := syscall.Mount(saved(t, text), path, "", syscall.MS_BIND, ""); err != nil {
		t.Skip(err)
	}
	defer func() { must(t, syscall.Unmount(path, syscall.MNT_DETACH)) }()

	store.Reload()
	store.Reload()
	wantLog(t, &log, `level=WARN msg="the file is a mount point and will not see its replacements; mount its directory instead"`)
	wantError(t, shadow.Edit(t.Context(), path, deleting("a")), "mount its directory instead")
	if left, _ := filepath.Glob(path + ".*"); !slices.Equal(left, []string{path + ".lock"}) {
		t.Errorf("the edit left %q", left)
	}
}
