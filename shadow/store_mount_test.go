package shadow_test

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

// withOwnMounts reports true in a copy of the test that runs in a mount namespace of its own.
func withOwnMounts(t *testing.T) bool {
	const variable = "SHADOW_TEST_HAS_OWN_MOUNTS"
	if os.Getenv(variable) != "" {
		return true
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"=1")
	child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS} // Go also makes its mounts private
	switch output, err := child.CombinedOutput(); {
	case child.Process == nil || bytes.Contains(output, []byte("--- SKIP")):
		t.Skipf("this needs the right to mount: %v\n%s", err, output)
	case err != nil:
		t.Fatalf("%v\n%s", err, output)
	}
	return false
}

func bind(t *testing.T, source, point string) {
	if err := syscall.Mount(source, point, "", syscall.MS_BIND, ""); err != nil {
		t.Skip(err)
	}
	t.Cleanup(func() { must(t, syscall.Unmount(point, syscall.MNT_DETACH)) })
}

func wantTokens(t *testing.T, store *shadow.Store, want string) {
	t.Helper()
	snapshot, err := store.Snapshot(t.Context())
	must(t, err)
	if got := idsOf(snapshot.All()); got != want {
		t.Errorf("the store has %q, want %q", got, want)
	}
}

func TestReplacedMountIsUnavailable(t *testing.T) {
	if !withOwnMounts(t) {
		return
	}
	const name = "/token.shadow"
	for way, c := range map[string]struct {
		mounted string
		replace func(dir string) error
		late    bool
	}{
		"file edited": {name, func(dir string) error { return shadow.Edit(t.Context(), dir+name, deleting("b")) }, false},
		"file moved":  {name, func(dir string) error { return os.Rename(dir+name, dir+"/backup") }, false},
		"file linked and removed": {name, func(dir string) error {
			return errors.Join(os.Link(dir+name, dir+"/backup"), os.Remove(dir+name))
		}, false},
		"directory moved": {"", func(dir string) error { return os.Rename(dir, dir+".old") }, false},
		"parent moved":    {name, func(dir string) error { return os.Rename(dir, dir+".old") }, true},
	} {
		t.Run(way, func(t *testing.T) {
			source, inside := newDir(t), t.TempDir()+"/with space"
			must(t, os.Mkdir(inside, 0o755))
			replaceFile(t, source+name, file(`"a": `+plain))
			replaceFile(t, inside+name, "")
			bind(t, source+c.mounted, inside+c.mounted)
			store := openUnwatched(t, inside+name, shadow.Options{})
			settle(t, store)
			// Neither a rewrite in place nor another file in the directory is a replacement.
			must(t, os.WriteFile(source+name, []byte(file(`"b": `+plain)), 0))
			replaceFile(t, source+"/other", "")
			wantTokens(t, store, "b")
			settle(t, store)

			must(t, c.replace(source))
			if c.late {
				rig.Eventually(t, "the move is seen", func() bool { _, ok := store.TrySnapshot(); return !ok })
			}
			_, err := store.Snapshot(t.Context())
			wantError(t, err, "source has been replaced")
			wantError(t, store.Status().Err, "source has been replaced")

			if way == "directory moved" {
				must(t, os.Rename(source+".old", source))
				wantTokens(t, store, "b")
			} else if way == "file edited" {
				wantError(t, openUnwatched(t, inside+name, shadow.Options{}).Status().Err, "source has been replaced")
			}
		})
	}
}

func TestEditOfAMountPointSaysWhatToDo(t *testing.T) {
	if !withOwnMounts(t) {
		return
	}
	path := saved(t, "")
	bind(t, saved(t, file(`"a": `+plain)), path)
	wantError(t, shadow.Edit(t.Context(), path, deleting("a")), "mount its directory instead")
	if left, _ := filepath.Glob(path + ".*"); !slices.Equal(left, []string{path + ".lock"}) {
		t.Errorf("the edit left %q", left)
	}
}

func TestFUSENeedsItsOption(t *testing.T) {
	if _, err := exec.LookPath("bindfs"); err != nil {
		t.Skip(err)
	}
	if !withOwnMounts(t) {
		return
	}
	source, point := filepath.Dir(saved(t, file(`"a": `+plain))), t.TempDir()
	if output, err := exec.Command("bindfs", source, point).CombinedOutput(); err != nil {
		t.Skipf("%v: %s", err, output)
	}
	t.Cleanup(func() { must(t, syscall.Unmount(point, syscall.MNT_DETACH)) })
	must(t, os.Symlink(saved(t, noTokens), source+"/link"))
	for _, name := range strings.Fields("/token.shadow /link") {
		_, err := openUnwatched(t, point+name, shadow.Options{}).Snapshot(t.Context())
		wantError(t, err, "on FUSE")
	}
	wantTokens(t, openUnwatched(t, point+"/token.shadow", shadow.Options{AllowRemoteFS: true}), "a")
}
