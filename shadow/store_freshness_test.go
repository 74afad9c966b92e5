package shadow_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

// ways are the ways of putting version n of a file at dir/token.shadow.
// Version 0 finds dir empty.
var ways = map[string]func(t *testing.T, dir string, n int, text string){
	"rename": func(t *testing.T, dir string, _ int, text string) {
		replaceFile(t, dir+"/token.shadow", text)
	},
	"rewrite with the old mtime": func(t *testing.T, dir string, _ int, text string) {
		f, err := os.OpenFile(dir+"/token.shadow", os.O_WRONLY|os.O_CREATE, 0o640)
		must(t, err)
		_, err = f.WriteString(text)
		must(t, errors.Join(err, f.Close(), os.Chtimes(f.Name(), sampleCreated, sampleCreated)))
	},
	"swapped symlink": func(t *testing.T, dir string, n int, text string) {
		target := fmt.Sprintf("%s.%d", dir, n)
		must(t, os.WriteFile(target, []byte(text), 0o640))
		swapLink(t, target, dir+"/token.shadow")
	},
	"Kubernetes volume": func(t *testing.T, dir string, n int, text string) {
		version := fmt.Sprint("..", n)
		must(t, os.Mkdir(dir+"/"+version, 0o755))
		must(t, os.WriteFile(dir+"/"+version+"/token.shadow", []byte(text), 0o640))
		swapLink(t, version, dir+"/..data")
		if n == 0 {
			must(t, os.Symlink("..data/token.shadow", dir+"/token.shadow"))
		}
		must(t, os.RemoveAll(fmt.Sprint(dir, "/..", n-1)))
	},
	"recreated directory": func(t *testing.T, dir string, _ int, text string) {
		must(t, errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o755), os.WriteFile(dir+"/token.shadow", []byte(text), 0o640)))
	},
}

func swapLink(t *testing.T, target, link string) {
	must(t, errors.Join(os.Symlink(target, link+".new"), os.Rename(link+".new", link)))
}

func newDir(t *testing.T) string {
	dir := filepath.Join(t.TempDir(), "etc")
	must(t, os.Mkdir(dir, 0o755))
	return dir
}

// newVersion returns a new secret and a file for it. All are of one size.
func newVersion(t *testing.T) (secret, text string) {
	token := shadow.GenerateToken()
	c, err := shadow.NewCredential(token, shadow.Cost{}) // a sha256 token would not be cached
	must(t, err)
	// Not through file, which might find one of its words in the random KEY.
	return string(token), fmt.Sprintf(`{"version": 1, "tokens": {"ci": {"key": %q, "hash": %q}}}`, c.Key, c.Hash.Text())
}

// surround puts the entry of a file from newVersion among enough others, in
// tokend's layout, that a reload reuses most chunks.
func surround(text string) string {
	_, ci, _ := strings.Cut(strings.TrimSuffix(text, "}}"), `"tokens": {`)
	return strings.Replace(manyEntries(), `"ci": {}`, ci, 1)
}

var manyEntries = sync.OnceValue(func() string {
	members := []string{`"ci": {}`}
	for i := range 1000 {
		members = append(members, fmt.Sprintf(`"a%d": %s`, i, plain), fmt.Sprintf(`"z%d": %s`, i, plain))
	}
	slices.Sort(members)
	return file(members...)
})

func wantVerdict(t *testing.T, verifier *verifycache.Verifier, id, secret string, want verifycache.Reason) {
	t.Helper()
	if got := verifier.Verify(t.Context(), id, []byte(secret)).Reason; got != want {
		t.Fatalf("the verdict is %s, want %s", got, want)
	}
}

// settle waits until the store answers by its stat alone.
func settle(t *testing.T, store *shadow.Store) {
	t.Helper()
	rig.Eventually(t, "the stat is trusted", func() bool {
		_, err := store.Snapshot(t.Context())
		return err == nil && store.Settled()
	})
}

// A store trusts its stat only once the file has been still for a moment, so
// each way runs both with changes back to back and with a settled store before
// each. There is never a pause between a change and the next request.
func TestNoStaleAnswer(t *testing.T) { testNoStaleAnswer(t, func(text string) string { return text }) }

func TestNoStaleAnswerFromALargeStore(t *testing.T) { testNoStaleAnswer(t, surround) }

func testNoStaleAnswer(t *testing.T, layOut func(string) string) {
	var runs sync.WaitGroup // not t.Parallel, whose limit is the cores: these mostly wait
	defer runs.Wait()
	for name, put := range ways {
		for _, mode := range []struct{ watched, settled bool }{{false, false}, {false, true}, {true, false}, {true, true}} {
			runs.Go(func() {
				t.Run(fmt.Sprintf("%s %+v", name, mode), func(t *testing.T) {
					dir := newDir(t)
					old, text := newVersion(t)
					put(t, dir, 0, layOut(text))
					store := openUnwatched(t, dir+"/token.shadow", shadow.Options{})
					if mode.watched {
						store.Watch(time.Second)
					}
					verifier := verifycache.New(store, verifycache.Options{})

					for n := 1; n <= 100; n++ {
						if mode.settled {
							settle(t, store)
						}
						warm(t, verifier, old)
						secret, text := newVersion(t)
						put(t, dir, n, layOut(text))
						if n%2 == 0 { // either secret may be the first to ask
							wantVerdict(t, verifier, "ci", secret, verifycache.Accepted)
						}
						wantVerdict(t, verifier, "ci", old, verifycache.Invalid)
						wantVerdict(t, verifier, "ci", secret, verifycache.Accepted)
						old = secret
					}
				})
			})
		}
	}
}

func warm(t *testing.T, verifier *verifycache.Verifier, secret string) {
	t.Helper()
	hits := verifier.Stats().Hits
	rig.Eventually(t, "the secret is cached", func() bool {
		wantVerdict(t, verifier, "ci", secret, verifycache.Accepted)
		return verifier.Stats().Hits > hits
	})
}

func TestSharedLoadIsNeverOlderThanItsCaller(t *testing.T) {
	const versions = 200
	numbered := func(n int64) string { return file(fmt.Sprintf(`"%06d": %s`, n, plain)) }
	path := saved(t, numbered(0))
	store := openUnwatched(t, path, shadow.Options{})

	var visible atomic.Int64
	var callers sync.WaitGroup
	defer callers.Wait()
	defer visible.Store(versions)
	for range 4 {
		callers.Go(func() {
			for n := visible.Load(); n < versions; n = visible.Load() {
				snapshot, err := store.Snapshot(t.Context())
				if err != nil {
					t.Error(err)
					return
				}
				for e := range snapshot.All() {
					if e.ID() < fmt.Sprintf("%06d", n) {
						t.Errorf("got version %s after %d was in place", e.ID(), n)
					}
				}
			}
		})
	}
	for n := range int64(versions) {
		replaceFile(t, path, numbered(n))
		visible.Store(n)
	}
}

func TestStatIsTrustedOnlyOnceSettled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := openUnwatched(t, saved(t, noTokens), shadow.Options{})
		for _, step := range []struct {
			pause time.Duration
			loads uint64
		}{{0, 1}, {19 * time.Millisecond, 1}, {4 * time.Second, 1}, {0, 0}, {time.Hour, 0}} {
			time.Sleep(step.pause)
			before := store.Loads()
			_, err := store.Snapshot(t.Context())
			if got := store.Loads() - before; err != nil || got != step.loads {
				t.Errorf("%+v: got %d loads, %v", step, got, err)
			}
		}
	})
}
