package lastuse

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tokend/tokend/shadow"
)

var never time.Time

func TestSavesEachMinuteAndAtShutdown(t *testing.T) {
	h := newHost(t)
	key := h.create("ci")
	store := h.open() // outside the bubble, whose clock its watcher would stop
	synctest.Test(t, func(t *testing.T) {
		h.t = t
		began := time.Now()
		tracker, stop := Start(h.dir, store, h.logger())
		time.Sleep(59 * time.Second)
		tracker.Touch("ci", key)
		h.expectUse("ci", began, never)

		time.Sleep(2 * time.Second)
		h.expectUse("ci", began, began.Add(59*time.Second))
		tracker.Touch("ci", key)
		running := h.saved()
		stop()
		h.expectUse("ci", began, time.Now())
		if running.Final || !h.saved().Final || h.logged.Len() > 0 {
			t.Errorf("final while running: %v, once stopped: %v; log: %s", running.Final, h.saved().Final, &h.logged)
		}
	})
}

// usedHost has tracked "ci" for two hours. It was used once, halfway.
func usedHost(t *testing.T) (h *host, key string, since, used time.Time) {
	h = newHost(t)
	key, since = h.create("ci"), h.now()
	h.start()
	h.run(time.Hour)
	h.Touch("ci", key)
	used = h.now()
	h.run(time.Hour)
	return h, key, since, used
}

func TestHistorySurvivesARestart(t *testing.T) {
	h, key, since, used := usedHost(t)
	h.restartAfter(time.Second)
	h.expectTime("secret", h.expectUse("ci", since, used).Secret(key), used)
	if h.saved().Final || h.logged.Len() > 0 {
		t.Errorf("final: %v; log: %s", h.saved().Final, &h.logged)
	}
}

func TestUncleanShutdownKeepsUsesButTracksAfresh(t *testing.T) {
	h, key, _, used := usedHost(t)
	h.Touch("ci", key) // never saved
	h.crash()
	h.move(time.Second)
	h.start()
	h.expectUse("ci", h.now(), used)
	h.expectUnused(false, "ci", 30*time.Minute)
	h.expectLog("did not shut down cleanly")
	h.run(30 * time.Minute)
	h.expectUnused(true, "ci", 30*time.Minute)
}

func TestBadStateCostsOnlyHistory(t *testing.T) {
	overwrite := func(text string) func(*host, string) error {
		return func(_ *host, path string) error { return os.WriteFile(path, []byte(text), 0o640) }
	}
	for name, c := range map[string]struct {
		spoil func(h *host, path string) error
		log   string
	}{
		"lost":          {func(h *host, _ string) error { return os.RemoveAll(h.dir) }, ""},
		"cut short":     {func(_ *host, path string) error { return os.Truncate(path, 100) }, "is damaged"},
		"empty":         {overwrite(""), "is damaged"},
		"null":          {overwrite("null"), "is damaged"},
		"never saved":   {overwrite(`{"version": 1}`), "is damaged"},
		"another shape": {overwrite(`{"version": 1, "saved": "2026-01-01T00:00:00Z", "tokens": []}`), "is damaged"},
		"newer":         {overwrite(`{"tokens": [], "version": 2}`), "is from a newer tokend"},
		"another file's": {func(h *host, _ string) error {
			h.file += ".moved"
			return os.Rename(strings.TrimSuffix(h.file, ".moved"), h.file)
		}, "the state is about"},
	} {
		t.Run(name, func(t *testing.T) {
			h, key, _, _ := usedHost(t)
			h.stop()
			h.must(c.spoil(h, filepath.Join(h.dir, fileName)))
			h.start()
			h.expectLog(c.log)
			h.expectUse("ci", h.now(), never)
			h.expectUnused(false, "ci", time.Second)
			h.Touch("ci", key)
			h.stop()
			h.expectUse("ci", h.now(), h.now())
		})
	}
}

func TestFailedSaveIsLoggedAndMadeUpFor(t *testing.T) {
	h := newHost(t)
	key, since := h.create("ci"), h.now()
	h.must(os.WriteFile(h.dir, nil, 0o640))
	h.start()
	h.Touch("ci", key)
	h.run(time.Hour)
	h.expectLog("cannot save last use")
	h.must(os.Remove(h.dir))
	h.run(time.Minute)
	h.expectUse("ci", since, since)
}

func TestPreviousSecretsHaveTheirOwnLastUse(t *testing.T) {
	h := newHost(t)
	chosen, err := shadow.NewCredential([]byte("hunter2"), shadow.Cost{MemoryKiB: 8, Passes: 1, Threads: 1})
	h.must(err)
	token, since := shadow.Token{ID: "web", Current: chosen, Created: h.now()}, h.now()
	h.put(token)
	h.start()
	h.Touch("web", "")
	token.Rotate(h.credential(), h.now(), h.now().Add(time.Hour))
	h.put(token)
	h.run(30 * time.Minute)
	h.Touch("web", token.Current.Key)
	current := h.now()
	h.restartAfter(time.Second)
	use := h.expectUse("web", since, current)
	h.expectTime("previous", use.Secret(""), since)
	h.expectTime("current", use.Secret(token.Current.Key), current)

	// An ended secret leaves the list, but its use is still the token's.
	h.run(30*time.Minute - 2*time.Second)
	h.Touch("web", "")
	last := h.now()
	h.run(time.Second)
	h.expectTime("ended", h.expectUse("web", since, last).Secret(""), never)
	h.run(2 * saveInterval)
	if n := h.recent.Size(); n != 0 {
		t.Errorf("%d ended secrets are still in memory", n)
	}
}

func TestRecreatedIDInheritsNothing(t *testing.T) {
	withCreationTime := func(h *host) { h.put(shadow.Token{ID: "ci", Current: h.credential(), Created: h.now()}) }
	for name, recreate := range map[string]func(*host){
		"with a save between": func(h *host) { h.delete("ci"); h.run(time.Second); h.create("ci") },
		"between two saves":   func(h *host) { h.delete("ci"); h.create("ci") },
		"in one edit":         withCreationTime,
		"while it is down":    func(h *host) { h.stop(); h.move(time.Second); withCreationTime(h); h.start() },
	} {
		t.Run(name, func(t *testing.T) {
			h, key, _, _ := usedHost(t)
			h.Touch("ci", key)
			recreate(h)
			since := h.now()
			h.run(time.Minute)
			h.expectTime("the old secret", h.expectUse("ci", since, never).Secret(key), never)
			h.expectUnused(false, "ci", time.Minute+time.Second)
		})
	}
}

func TestDeletedIDIsForgotten(t *testing.T) {
	h, key, _, _ := usedHost(t)
	h.delete("ci")
	h.Touch("ci", key) // a request that was under way
	h.run(2 * saveInterval)
	if saved, inMemory := len(h.saved().Tokens), h.recent.Size(); saved+inMemory > 0 {
		t.Errorf("%d ids are saved and %d in memory", saved, inMemory)
	}
}

func TestFaultsInTheTokenFileLoseNothing(t *testing.T) {
	for name, spoil := range map[string]func(string) string{
		"bad file":     func(string) string { return "{" },
		"locked entry": func(good string) string { return strings.Replace(good, `"hash"`, `"oops": 1, "hash"`, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			h, key, since, used := usedHost(t)
			good, err := os.ReadFile(h.file)
			h.must(err)
			h.write(spoil(string(good)))
			h.run(10 * time.Minute)
			h.restartAfter(time.Second)
			h.run(10 * time.Minute)
			h.write(string(good))
			h.run(time.Minute)
			h.expectTime("secret", h.expectUse("ci", since, used).Secret(key), used)
		})
	}
}

func TestBytesThatJSONCannotHoldDoNotStopSaves(t *testing.T) {
	h := newHost(t)
	h.file += "\xff"
	c := h.credential()
	h.write(fmt.Sprintf(`{"version": 1, "tokens": {"ci": {"key": %q, "hash": %q}, "`+"\xff"+`": {}}}`, c.Key, c.Hash.Text()))
	h.start()
	since := h.now()
	h.Touch("ci", c.Key)
	h.restartAfter(time.Second)
	h.expectUse("ci", since, since)
}

func TestTouchWhileSavingAndEditing(t *testing.T) {
	h := newHost(t)
	key, since := h.create("ci"), h.now()
	h.start()
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			for range 20_000 {
				h.Touch("ci", key)
				h.Touch("other", "")
			}
		})
	}
	for range 3 {
		h.create("other")
		h.save(false)
		h.delete("other")
	}
	callers.Wait()
	h.stop()
	h.expectUse("ci", since, since)
}

func TestTouchAllocatesNothing(t *testing.T) {
	h, key, _, _ := usedHost(t)
	if n := testing.AllocsPerRun(100, func() { h.move(time.Second); h.Touch("ci", key) }); n > 0 {
		t.Errorf("Touch allocates %v times", n)
	}
}

func BenchmarkTouch(b *testing.B) {
	h := newHost(b)
	key := h.create("ci")
	tracker, stop := Start(h.dir, h.open(), h.logger())
	defer stop()
	b.ReportAllocs()
	for b.Loop() {
		tracker.Touch("ci", key)
	}
}

func TestAClockJumpDoesNotAgeANewToken(t *testing.T) {
	h := newHost(t)
	h.start()
	h.create("new")
	h.move(100 * 24 * time.Hour)
	h.save(false)
	h.expectUse("new", h.now(), time.Time{})
}
