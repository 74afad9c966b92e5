package lastuse

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/puzpuzpuz/xsync/v3"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
)

const saveInterval = time.Minute

type secret struct{ id, key string }

// A Tracker notes acceptances. Touch is safe for concurrent use.
type Tracker struct {
	dir   string
	store *shadow.Store
	log   *slog.Logger

	// recent holds Unix times. A hit only loads from the map, and writes its
	// time at most once a second.
	recent *xsync.MapOf[secret, *atomic.Int64]
	// history is as last saved. Only Start and the goroutine that it starts use it.
	history *History
}

// Start carries on the history in dir, or begins one, and saves it once a
// minute. stop saves it for the last time; call it once nothing is accepted any
// more. Failures are logged and cost only history.
func Start(dir string, store *shadow.Store, log *slog.Logger) (t *Tracker, stop func()) {
	t = &Tracker{dir: dir, store: store, log: log, recent: xsync.NewMapOf[secret, *atomic.Int64]()}
	t.history = t.resume(store.Status().Path, time.Now().UTC())
	t.save(false)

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

// Touch notes that the secret of id with that KEY was accepted just now.
func (t *Tracker) Touch(id, key string) {
	now := time.Now().Unix()
	if last, found := t.recent.Load(secret{id, key}); !found {
		last = new(atomic.Int64)
		last.Store(now)
		t.recent.Store(secret{id, key}, last)
	} else if last.Load() != now {
		last.Store(now)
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
	default:
		if !h.Final {
			// Any token may have been used after the last save.
			t.log.Warn("tokend did not shut down cleanly; last uses are kept, but count as tracked only from now")
			for id, use := range h.Tokens {
				use.Since = now
				h.Tokens[id] = use
			}
		}
		h.Saved = now
		return h
	}
	return &History{Version: formatVersion, File: file, Saved: now}
}

func (t *Tracker) save(final bool) {
	t.collect(time.Now().UTC())
	t.history.Final = final
	err := os.MkdirAll(t.dir, 0o750)
	if err == nil {
		err = lockfile.Update(context.Background(), filepath.Join(t.dir, fileName), func(*os.File) ([]byte, error) {
			return json.Marshal(t.history)
		})
	}
	if err != nil {
		t.log.Warn("cannot save last use", "error", err.Error())
	}
}

// collect brings the history up to now, and forgets ids and secrets that are gone.
func (t *Tracker) collect(now time.Time) {
	status := t.store.Status()
	if status.LoadedAt.IsZero() {
		return // the file has been bad from the start: nothing is known to be gone
	}
	tokens := make(map[string]Use, status.LastGood.Len())
	for e := range status.LastGood.All() {
		if shadow.CheckID(e.ID()) != nil {
			continue
		}
		use, known := t.history.Tokens[e.ID()]
		if !known {
			use.Since = t.history.Saved
		}
		use.Secrets = slices.DeleteFunc(use.Secrets, func(s SecretUse) bool { return !live(e, s.Key, now) })
		tokens[e.ID()] = use
	}
	t.recent.Range(func(s secret, unix *atomic.Int64) bool {
		last := time.Unix(unix.Load(), 0).UTC()
		if use, exists := tokens[s.id]; exists {
			tokens[s.id] = use.with(SecretUse{s.key, last})
		}
		// One that was used lately may be newer than the snapshot, so it stays.
		if now.Sub(last) > saveInterval && !live(status.LastGood.ByID(s.id), s.key, now) {
			t.recent.Delete(s)
		}
		return true
	})
	t.history.Tokens, t.history.Saved = tokens, now
}

func live(e *shadow.Entry, key string, now time.Time) bool {
	if e == nil {
		return false
	}
	_, ok := e.Credential(key, now)
	return ok
}

func (u Use) with(latest SecretUse) Use {
	u.Secrets = append(slices.DeleteFunc(u.Secrets, func(s SecretUse) bool { return s.Key == latest.Key }), latest)
	if latest.Last.After(u.Last) {
		u.Last = latest.Last
	}
	return u
}
