package shadow_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

// never keeps the periodic check out of a test, so that only events can pass it.
const never = 24 * time.Hour

// awaitLoad asks only for the status, which does not look at the file.
func awaitLoad(t *testing.T, store *shadow.Store, text string) {
	t.Helper()
	want := parse(t, text).Digest()
	rig.Eventually(t, "the watcher has loaded the file", func() bool {
		status := store.Status()
		return status.Err == nil && status.LastGood.Digest() == want
	})
}

// watch returns once the watcher is armed, which its first load shows.
func watch(t *testing.T, path string, rearm time.Duration) *shadow.Store {
	store := openUnwatched(t, path, shadow.Options{})
	store.Watch(rearm)
	rig.Eventually(t, "the watcher is armed", func() bool { return store.Loads() > 1 })
	return store
}

func TestEventsAloneReload(t *testing.T) {
	for name, put := range ways {
		t.Run(name, func(t *testing.T) {
			dir := newDir(t)
			store := watch(t, dir+"/token.shadow", never)
			for n := range 10 {
				_, text := newVersion(t)
				put(t, dir, n, text)
				awaitLoad(t, store, text)
			}
		})
	}
}

func TestEventsFollowADirectoryThatComesAndGoes(t *testing.T) {
	root := newDir(t)
	path := root + "/a/b/token.shadow"
	store := watch(t, path, never)
	for range 3 {
		_, text := newVersion(t)
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		replaceFile(t, path, text)
		awaitLoad(t, store, text)

		must(t, os.RemoveAll(root))
		rig.Eventually(t, "the file is missed", func() bool { return errors.Is(store.Status().Err, os.ErrNotExist) })
	}
}

func TestWatchMovesToANewDirectoryOfTheSameName(t *testing.T) {
	root := newDir(t)
	for _, parent := range []string{"/live", "/next"} {
		must(t, os.MkdirAll(root+parent+"/dir", 0o755))
		replaceFile(t, root+parent+"/dir/token.shadow", file(`"`+parent+`": `+plain))
	}
	path := root + "/live/dir/token.shadow"
	store := watch(t, path, never)

	// Renaming a parent sends no event. Any later one must reveal it, as a tick would.
	must(t, errors.Join(os.Rename(root+"/live", root+"/old"), os.Rename(root+"/next", root+"/live")))
	must(t, os.WriteFile(root+"/old/dir/nudge", nil, 0o600))
	awaitLoad(t, store, content(t, path))
	for range 3 {
		_, text := newVersion(t)
		replaceFile(t, path, text)
		awaitLoad(t, store, text)
	}
}

func TestTicksFindWhatEventsMiss(t *testing.T) {
	path, target := newDir(t)+"/token.shadow", newDir(t)+"/token.shadow"
	must(t, os.Symlink(target, path))
	store := watch(t, path, 5*time.Millisecond)
	replaceFile(t, target, noTokens) // in a directory that nothing leads to yet
	awaitLoad(t, store, noTokens)
}

func TestWatcherComesToRest(t *testing.T) {
	for name, spoil := range map[string]func(path string) error{
		"good file":         func(path string) error { return os.WriteFile(path, []byte(noTokens), 0o640) },
		"bad file":          func(path string) error { return os.Truncate(path, 1) },
		"missing file":      os.Remove,
		"missing directory": func(path string) error { return os.RemoveAll(filepath.Dir(path)) },
		"symlink loop":      func(path string) error { return errors.Join(os.Remove(path), os.Symlink(path, path)) },
		"directory":         func(path string) error { return errors.Join(os.Remove(path), os.Mkdir(path, 0o755)) },
		"file for a directory": func(path string) error {
			return errors.Join(os.RemoveAll(filepath.Dir(path)), os.WriteFile(filepath.Dir(path), nil, 0o600))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path := newDir(t) + "/token.shadow"
			replaceFile(t, path, noTokens)
			store := watch(t, path, never)
			must(t, spoil(path))

			// A slow machine can only lower the count; a loop would run to thousands.
			time.Sleep(100 * time.Millisecond)
			if n := store.Loads(); n > 20 {
				t.Errorf("one change led to %d loads", n)
			}
		})
	}
}
