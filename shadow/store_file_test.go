package shadow_test

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

// bothLayouts returns a file as tokend writes it, and as another program might.
func bothLayouts(text string) []string { return []string{text, strings.ReplaceAll(text, "\n", "\r\n")} }

func TestTouchesDuringAReadAreNoChange(t *testing.T) {
	for _, text := range bothLayouts(file(`"a": ` + plain)) {
		path, touched := saved(t, text), sampleCreated
		snapshot, err := shadow.ReadDisturbed(path, func() {
			touched = touched.Add(time.Second)
			must(t, os.Chtimes(path, touched, touched))
			must(t, os.Chmod(path, 0o640))
		})
		if err != nil || snapshot.ByID("a") == nil {
			t.Errorf("got %v, %v", snapshot, err)
		}
	}
}

func TestRewritesDuringAReadNeverGiveAMix(t *testing.T) {
	version := func(n int) string {
		padding := `{"hash": "SHA1", "comment": "` + strings.Repeat("x", 600<<10) + `"}` // so that it takes several reads
		return file(fmt.Sprintf(`"a%04d": %s`, n, plain), `"m": `+padding, fmt.Sprintf(`"z%04d": %s`, n, plain))
	}
	for layout := range 2 {
		for _, rewrites := range []int{1, 2, 3, 4, 5, 6, 9999} {
			path, n := saved(t, bothLayouts(version(0))[layout]), 0
			snapshot, err := shadow.ReadDisturbed(path, func() {
				if n < rewrites {
					n++
					must(t, os.WriteFile(path, []byte(bothLayouts(version(n))[layout]), 0o640))
					must(t, os.Chtimes(path, time.Time{}, time.Unix(int64(n), 0))) // the clock may not have ticked
				}
			})
			if n < rewrites {
				wantError(t, err, "changed while it was read")
			} else if must(t, err); snapshot.Digest() != parse(t, content(t, path)).Digest() {
				t.Errorf("after %d rewrites the snapshot is not of the file", n)
			}
		}
	}
}

func TestStoreAnswersWhileItsFileIsTouched(t *testing.T) {
	path := largeStore(t, 5000)
	store := openUnwatched(t, path, shadow.Options{})
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for tick := time.Tick(50 * time.Microsecond); os.Chtimes(path, time.Time{}, time.Now()) == nil; <-tick {
			select {
			case <-stop:
				return
			default:
			}
		}
	}()
	defer func() { close(stop); <-stopped }()
	for i := range 200 {
		store.Reload()
		must(t, store.Status().Err)
		if i%20 == 0 {
			must(t, shadow.Edit(t.Context(), path, deleting(fmt.Sprint("token-", i))))
		}
	}
	if status := store.Status(); status.Reloads != 10 || status.LastGood.Len() != 4990 {
		t.Errorf("ten edits gave %d reloads and left %d tokens", status.Reloads, status.LastGood.Len())
	}
}
