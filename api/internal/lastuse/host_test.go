package lastuse

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

const day = 24 * time.Hour

// A host is a real token file and state directory, and a clock that moves when told.
type host struct {
	*Tracker  // nil while the daemon is down
	t         testing.TB
	file, dir string
	store     *shadow.Store
	logged    strings.Builder
	nanos     atomic.Int64
}

func newHost(t testing.TB) *host {
	root := t.TempDir()
	h := &host{t: t, file: filepath.Join(root, "token.shadow"), dir: filepath.Join(root, "state")}
	h.nanos.Store(time.Now().Truncate(time.Second).UnixNano())
	h.edit(func(*shadow.Draft) error { return nil })
	return h
}

func (h *host) must(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatal(err)
	}
}

func (h *host) now() time.Time       { return time.Unix(0, h.nanos.Load()).UTC() }
func (h *host) move(d time.Duration) { h.nanos.Add(int64(d)) }

func (h *host) open() *shadow.Store {
	store, err := shadow.Open(h.file, shadow.Options{})
	h.must(err)
	h.t.Cleanup(func() { store.Close() })
	h.store = store
	return store
}

func (h *host) logger() *slog.Logger { return slog.New(slog.NewTextHandler(&h.logged, nil)) }

func (h *host) start() {
	h.Tracker = newTracker(h.dir, h.open(), h.logger(), h.now)
	h.resume()
	h.save(false)
}

func (h *host) crash() {
	h.must(h.store.Close())
	h.Tracker, h.store = nil, nil
}

func (h *host) stop() {
	h.save(true)
	h.crash()
}

func (h *host) restartAfter(d time.Duration) {
	h.stop()
	h.move(d)
	h.start()
}

// run lets d pass under a running daemon. Of its saves, only the last reaches the disk.
func (h *host) run(d time.Duration) {
	for ; d > saveInterval; d -= saveInterval {
		h.move(saveInterval)
		h.advance(h.now())
	}
	h.move(d)
	h.save(false)
}

func (h *host) edit(change func(*shadow.Draft) error) {
	h.t.Helper()
	h.must(shadow.NewEditor(h.file).EditOrCreate(h.t.Context(), change))
	if h.store != nil {
		h.store.Reload()
	}
}

func (h *host) write(text string) {
	h.must(os.WriteFile(h.file, []byte(text), 0o640))
	if h.store != nil {
		h.store.Reload()
	}
}

func (h *host) put(token shadow.Token) {
	h.t.Helper()
	h.edit(func(d *shadow.Draft) error {
		_, err := d.Put(token)
		return err
	})
}

func (h *host) credential() shadow.Credential {
	c, err := shadow.NewSHA256Credential(shadow.GenerateToken())
	h.must(err)
	return c
}

// create stores a token that does not say when it was created, and returns its KEY.
func (h *host) create(id string) string {
	c := h.credential()
	h.put(shadow.Token{ID: id, Current: c})
	return c.Key
}

func (h *host) delete(id string) { h.edit(func(d *shadow.Draft) error { return d.Delete(id) }) }

func (h *host) saved() *History {
	h.t.Helper()
	history, err := Read(h.dir)
	h.must(err)
	return history
}

func (h *host) expectTime(what string, got, want time.Time) {
	h.t.Helper()
	if !got.Equal(want) {
		h.t.Errorf("%s: %v, want %v", what, got, want)
	}
}

func (h *host) expectUse(id string, since, last time.Time) Use {
	h.t.Helper()
	use := h.saved().Tokens[id]
	h.expectTime(id+" tracked since", use.Since, since)
	h.expectTime(id+" last used", use.Last, last)
	return use
}

func (h *host) expectUnused(want bool, id string, span time.Duration) {
	h.t.Helper()
	if got := h.saved().unusedAt(h.now(), id, time.Time{}, span); got != want {
		h.t.Errorf("%s unused for %v: %v, want %v", id, span, got, want)
	}
}

func (h *host) expectLog(text string) {
	h.t.Helper()
	if !strings.Contains(h.logged.String(), text) {
		h.t.Errorf("the log lacks %q:\n%s", text, &h.logged)
	}
}
