package lastuse

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/puzpuzpuz/xsync/v3"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
)

const (
	saveInterval = time.Minute
	// overdue is the time without a save that shows that tracking has stopped.
	overdue = 3 * saveInterval
)

type secret struct{ id, key string }

// A Tracker notes acceptances. Touch is safe for concurrent use.
type Tracker struct {
	dir   string
	store *shadow.Store
	log   *slog.Logger
	now   func() time.Time

	// recent holds Unix times. A hit only loads from the map, and writes its
	// time at most once a second.
	recent *xsync.MapOf[secret, *atomic.Int64]

	mu   sync.Mutex
	born map[string]time.Time // ids given to a new token since the last save

	// Only Start and the goroutine that it starts use what follows.
	history  *History // as last saved
	caughtUp bool     // with the edits made before Start
}

// Start carries on the history in dir, or begins one, and saves it once a
// minute. stop saves it for the last time; call it once nothing is accepted any
// more. Failures are logged and cost only history. Each daemon needs a dir of its own.
func Start(dir string, store *shadow.Store, log *slog.Logger) (t *Tracker, stop func()) {
	t = newTracker(dir, store, log, time.Now)
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for tick := time.Tick(saveInterval); ; {
			select {
			case <-tick:
				t.save(false)
			case <-stopping:
				t.save(true)
				return
			}
		}
	}()
	return t, func() {
		close(stopping)
		<-stopped
	}
}

func newTracker(dir string, store *shadow.Store, log *slog.Logger, now func() time.Time) *Tracker {
	t := &Tracker{
		dir: dir, store: store, log: log, now: now,
		recent: xsync.NewMapOf[secret, *atomic.Int64](), born: make(map[string]time.Time),
	}
	store.OnChange(t.noteChanges)
	// A path can be any bytes, and JSON cannot.
	t.history = t.resume(strings.ToValidUTF8(store.Status().Path, "\uFFFD"), t.now().UTC())
	t.save(false)
	return t
}

// Touch notes that the secret of id with that KEY was accepted just now.
func (t *Tracker) Touch(id, key string) {
	now := t.now().Unix()
	if last, found := t.recent.Load(secret{id, key}); !found {
		last = new(atomic.Int64)
		last.Store(now)
		t.recent.Store(secret{id, key}, last)
	} else if last.Load() != now {
		last.Store(now)
	}
}

// noteChanges keeps a new token from inheriting the history of an earlier one
// with its id. The two may be less than a save apart.
func (t *Tracker) noteChanges(changes []shadow.Change) {
	ended := make(map[string]bool)
	t.mu.Lock()
	for _, c := range changes {
		replaced := c.Old != nil && c.New != nil && c.New.Token().Created.After(c.Old.Token().Created)
		if c.New == nil || replaced {
			ended[c.ID] = true
		}
		if c.Old == nil || replaced {
			t.born[c.ID] = t.now().UTC()
		}
	}
	t.mu.Unlock()
	if len(ended) > 0 {
		t.recent.Range(func(s secret, _ *atomic.Int64) bool {
			if ended[s.id] {
				t.recent.Delete(s)
			}
			return true
		})
	}
}

func (t *Tracker) resume(file string, now time.Time) *History {
	h, err := Read(t.dir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		t.log.Warn("last use starts afresh", "cause", err.Error())
	case h.File != file:
		t.log.Warn("last use starts afresh", "cause", "the state is about "+h.File)
	case !h.Final:
		// Any token may have been used after the last save.
		t.log.Warn("tokend did not shut down cleanly; last uses are kept, but count as tracked only from now")
		h.beginAgain(now)
		return h
	default:
		h.skipTo(now)
		return h
	}
	return &History{Version: formatVersion, File: file, Saved: now}
}

func (t *Tracker) save(final bool) {
	t.collect(t.now().UTC())
	t.history.Final = final
	err := os.MkdirAll(t.dir, 0o750)
	if err == nil {
		err = lockfile.Update(context.Background(), filepath.Join(t.dir, fileName), func(*os.File) ([]byte, error) {
			return t.history.encode()
		})
	}
	if err != nil {
		t.log.Warn("cannot save last use", "error", err.Error())
	}
}
