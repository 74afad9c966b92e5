package lastuse

import (
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/puzpuzpuz/xsync/v3"

	"github.com/tokend/tokend/shadow"
)

const (
	saveInterval = time.Minute
	// overdue is the time without a save that shows that tracking has stopped.
	overdue = 3 * saveInterval
	// smallStore is the most tokens for which Start waits for the first save.
	smallStore = 10_000
)

// A Tracker notes acceptances. Touch is safe for concurrent use.
//
// It holds only what has happened since the last save. Each save merges that
// into the file, so memory does not grow with the store.
type Tracker struct {
	dir   string
	store *shadow.Store
	log   *slog.Logger
	now   func() time.Time

	recent *xsync.MapOf[string, *activity] // by id

	mu      sync.Mutex
	created map[string]time.Time // ids given to a new token since a save last looked

	saver // used by one goroutine at a time
}

// Start continues the history in dir, or begins one, and saves it once a
// minute. stop saves it for the last time; call it once nothing is accepted any
// more. Failures are logged and cost only history. Each daemon needs a dir of its own.
func Start(dir string, store *shadow.Store, log *slog.Logger) (t *Tracker, stop func()) {
	t = newTracker(dir, store, log, time.Now)
	firstSave := sync.OnceFunc(func() {
		t.resume()
		t.save(false)
	})
	if store.Status().LastGood.Len() <= smallStore {
		firstSave()
	}
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		firstSave()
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
		recent: xsync.NewMapOf[string, *activity](), created: make(map[string]time.Time),
	}
	store.OnChange(t.noteChanges)
	t.unlistedSince = now().UTC()
	return t
}

// Touch notes that the secret of id with that KEY was accepted just now.
func (t *Tracker) Touch(id, key string) {
	now := t.now().Unix()
	if a, found := t.recent.Load(id); found && a.touch(key, now) {
		return
	}
	// The id is copied, or it would keep the snapshot's text in memory.
	t.recent.Compute(strings.Clone(id), func(a *activity, found bool) (*activity, bool) {
		if !found {
			a = new(activity)
		}
		a.touch(key, now)
		return a, false
	})
}

// dropIdle forgets the ids that have not been used since a time.
func (t *Tracker) dropIdle(since time.Time) {
	for id := range t.recent.Range {
		t.recent.Compute(id, func(a *activity, found bool) (_ *activity, remove bool) {
			return a, !found || a.retireIfIdle(since)
		})
	}
}

// noteChanges keeps a new token from inheriting the history of an earlier one
// with its id. The two may be less than a save apart.
func (t *Tracker) noteChanges(changes []shadow.Change) {
	now := t.now().UTC()
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range changes {
		if c.New == nil {
			t.recent.Delete(c.ID)
			delete(t.created, c.ID)
		} else if c.Old == nil || c.New.Token().Created.After(c.Old.Token().Created) {
			t.recent.Delete(c.ID)
			t.created[strings.Clone(c.ID)] = now
		}
	}
}
