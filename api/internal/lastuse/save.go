package lastuse

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/lockfile"
)

// A saver holds what the next save must know beyond the recent activity.
type saver struct {
	history History   // without its tokens
	onDisk  time.Time // the Saved of the file to merge with; zero if there is none

	// The rest is reset by a save that succeeds.
	unlistedSince time.Time            // the Since of ids that the file does not list
	restarted     bool                 // every id takes unlistedSince
	newTokens     map[string]time.Time // ids whose earlier history is dropped
	resumed       bool                 // tokens may have been replaced while the daemon was down
}

// resume takes over the saved history, as far as it can be trusted.
func (t *Tracker) resume() {
	// A path can be any bytes, and JSON cannot.
	file, began := strings.ToValidUTF8(t.store.Status().Path, "\uFFFD"), t.unlistedSince
	t.history = History{Version: formatVersion, File: file, Saved: began}
	h, err := scanDir(t.dir, func(string, jsontext.Value) error { return nil })
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		t.log.Warn("last use starts afresh", "cause", err.Error())
	case h.File != file:
		t.log.Warn("last use starts afresh", "cause", "the state is about "+h.File)
	case !h.Final:
		// Any token may have been used after the last save.
		t.log.Warn("tokend did not shut down cleanly; last uses are kept, but count as tracked only from now")
		t.onDisk, t.resumed, t.restarted = h.Saved, true, true
	default:
		t.history, t.onDisk, t.resumed = *h, h.Saved, true
		t.skipTo(began)
	}
}

// skipTo moves the history on to now, over a time in which nothing was tracked.
func (s *saver) skipTo(now time.Time) {
	if !s.history.addPause(now) {
		s.unlistedSince, s.restarted = now, true
		for id := range s.newTokens {
			s.newTokens[id] = now
		}
	}
}

// advance brings the history's times up to now.
func (t *Tracker) advance(now time.Time) {
	if step := now.Sub(t.history.Saved); step < 0 || step > overdue {
		t.skipTo(now) // the clock was set, or the machine slept
	}
	t.mu.Lock()
	created := t.created
	t.created = make(map[string]time.Time)
	t.mu.Unlock()
	for id, at := range created {
		if at.Before(t.history.Saved) || at.After(now) { // the clock has jumped since
			created[id] = now
		}
	}
	for id, at := range t.newTokens {
		if _, again := created[id]; !again {
			created[id] = at
		}
	}
	t.newTokens, t.history.Saved = created, now
}

func (t *Tracker) save(final bool) {
	status := t.store.Status()
	if status.LoadedAt.IsZero() {
		return // the store has been bad from the start, so nothing was accepted or is known to be gone
	}
	now := t.now().UTC()
	t.advance(now)
	t.history.Final = final
	m := &merge{tracker: t, snapshot: status.LastGood}
	err := t.write(m)
	if m.oldFileErr != nil {
		t.log.Warn("last use starts afresh", "cause", m.oldFileErr.Error())
		t.onDisk, m = time.Time{}, &merge{tracker: t, snapshot: status.LastGood}
		err = t.write(m)
	}
	if err != nil {
		t.log.Warn("cannot save last use", "error", err.Error())
	}
	if err == nil || errors.Is(err, lockfile.ErrNotSynced) { // the file has the counts either way
		t.saver = saver{history: t.history, onDisk: now, unlistedSince: now}
		for _, saved := range m.counts {
			saved.activity.unsaved.Add(-saved.count)
		}
		// An id that was used lately may be newer than the snapshot, and so not saved yet.
		t.dropIdle(now.Add(-saveInterval))
	}
}

func (t *Tracker) write(m *merge) error {
	if err := os.MkdirAll(t.dir, 0o750); err != nil {
		return err
	}
	return lockfile.Rewrite(context.Background(), filepath.Join(t.dir, fileName), func(current *os.File) (io.WriterTo, error) {
		if !t.onDisk.IsZero() {
			m.oldFile = current
		}
		return m, nil
	})
}
