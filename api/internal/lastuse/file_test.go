package lastuse

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"
)

func TestReadOneAgreesWithRead(t *testing.T) {
	h := newHost(t)
	ids := []string{"c", "ci", `ci"`, `ci\`, "ci2", "jürgen", "tokens", "}}", "\uff5e", "😀"}
	h.start()
	for i, id := range append([]string{"an empty history"}, ids...) {
		if i > 0 {
			h.Touch(id, h.create(id))
		}
		h.restartAfter(time.Second)
		all := h.saved()
		for _, id := range append(ids, "", "nobody", "\xff") {
			want := *all
			want.Tokens = map[string]Use{}
			if use, listed := all.Tokens[id]; listed {
				want.Tokens[id] = use
			}
			if got, err := ReadOne(h.dir, id); err != nil || !reflect.DeepEqual(got, &want) {
				t.Fatalf("%q: read %+v, %v\nwant %+v", id, got, err, want)
			}
		}
	}
	h.must(os.Truncate(filepath.Join(h.dir, fileName), 1000))
	if _, err := ReadOne(h.dir, "😀"); err == nil {
		t.Error("a file that is cut short was read")
	}
}

func TestUsesAreCountedExactly(t *testing.T) {
	const callers, each = 4, 20_000
	h := newHost(t)
	key := h.create("ci")
	h.start()
	var running sync.WaitGroup
	for range callers {
		running.Go(func() {
			for range each {
				h.Touch("ci", key)
			}
		})
	}
	for range 10 {
		h.run(2 * saveInterval) // long enough for the id to count as idle
	}
	running.Wait()
	h.restartAfter(time.Second)
	h.Touch("ci", key)
	h.run(time.Second)
	h.expectUses("ci", callers*each+1)

	h.delete("ci")
	h.Touch("ci", h.create("ci"))
	h.run(time.Second)
	h.expectUses("ci", 1)
}

func TestUsesStartAgainWithTracking(t *testing.T) {
	for name, interrupt := range map[string]func(*host){
		"crash":     func(h *host) { h.crash(); h.start() },
		"long stop": func(h *host) { h.restartAfter(longestPause + time.Second) },
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			key := h.create("ci")
			h.start()
			h.Touch("ci", key)
			h.run(saveInterval)
			h.expectUses("ci", 1)
			before := h.saved().Tokens["ci"]

			interrupt(h)
			if use := h.saved().Tokens["ci"]; use.Uses != 0 || !use.Since.After(use.Last) || !use.Last.Equal(before.Last) {
				t.Errorf("%+v became %+v, want the same last use, a later start and no uses", before, use)
			}
			h.Touch("ci", key)
			h.run(saveInterval)
			h.expectUses("ci", 1)
		})
	}
}

func (h *host) expectUses(id string, want uint64) {
	h.t.Helper()
	if got := h.saved().Tokens[id].Uses; got != want {
		h.t.Errorf("%s has %d uses, want %d", id, got, want)
	}
}

// An older copy would hide the uses since it was made.
func TestFileThatChangesUnderTheDaemonIsNotTrusted(t *testing.T) {
	for cause, spoil := range map[string]func(older, current []byte) []byte{
		"was replaced":    func(older, _ []byte) []byte { return older },
		"json is damaged": func(_, current []byte) []byte { return current[:len(current)-5] },
		"is damaged": func(_, current []byte) []byte {
			return bytes.Replace(current, []byte(`"uses":2`), []byte(`"uses":-2`), 1)
		},
	} {
		h, key, _, _ := usedHost(t)
		path := filepath.Join(h.dir, fileName)
		older, err := os.ReadFile(path)
		h.must(err)
		h.Touch("ci", key)
		h.run(time.Minute)
		current, err := os.ReadFile(path)
		h.must(err)
		h.must(os.WriteFile(path, spoil(older, current), 0o640))

		since := h.now()
		h.Touch("ci", key)
		h.run(time.Minute)
		h.expectLog(cause)
		h.expectUse("ci", since, since)
		h.expectUses("ci", 1)
	}
}

// largeHost has n tokens, whose ids and KEYs it returns.
func largeHost(t testing.TB, n int) (h *host, ids, keys []string) {
	h = newHost(t)
	var text strings.Builder
	for i := range n {
		c := h.credential()
		ids, keys = append(ids, fmt.Sprintf("token-%07d", i)), append(keys, c.Key)
		fmt.Fprintf(&text, `,%q: {"key": %q, "hash": %q}`, ids[i], c.Key, c.Hash.Text())
	}
	h.write(`{"version": 1, "tokens": {` + text.String()[1:] + "}}")
	return h, ids, keys
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the first only moves what pools hold
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestLargeStoreCostsNoMemoryForUnusedIDs(t *testing.T) {
	const n = 2 * smallStore
	h, ids, keys := largeHost(t, n)
	store := h.open()
	before := liveHeap()
	for range 2 {
		tracker, stop := Start(h.dir, store, h.logger())
		tracker.Touch(ids[7], keys[7])
		stop()
	}
	if kept := liveHeap() - before; kept > 8*n { // the store's listeners keep both trackers alive
		t.Errorf("%d bytes are kept for %d ids", kept, n)
	}
	h.expectUses(ids[7], 2)
	if saved := h.saved(); len(saved.Tokens) != n || saved.Tokens[ids[n-1]].Since.IsZero() {
		t.Errorf("%d of %d ids are tracked", len(saved.Tokens), n)
	}
	runtime.KeepAlive(keys)
}

// BenchmarkLargeHistory has 100,000 tokens, all of them used.
func BenchmarkLargeHistory(b *testing.B) {
	h, ids, keys := largeHost(b, 100_000)
	h.start()
	for i, id := range ids {
		h.Touch(id, keys[i])
	}
	h.run(2 * saveInterval)
	b.Run("ReadOne", func(b *testing.B) {
		for b.Loop() {
			_, err := ReadOne(h.dir, ids[len(ids)-1])
			h.must(err)
		}
	})
	b.Run("idle save", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			h.run(time.Second)
		}
	})
}
