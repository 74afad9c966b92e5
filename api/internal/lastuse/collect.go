package lastuse

import (
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tokend/tokend/shadow"
)

const (
	// longestPause is the longest after which tracking counts as having gone on.
	longestPause = 24 * time.Hour
	maxPauses    = 1000
)

// collect brings the history up to now, and forgets ids and secrets that are gone.
func (t *Tracker) collect(now time.Time) {
	status := t.store.Status()
	if status.LoadedAt.IsZero() {
		return // the file has been bad from the start: nothing is known to be gone
	}
	if step := now.Sub(t.history.Saved); step < 0 || step > overdue {
		t.history.skipTo(now) // the clock was set, or the machine slept
	}
	t.carryOver(status.LastGood, now)
	tokens := t.history.Tokens
	t.recent.Range(func(s secret, unix *atomic.Int64) bool {
		last := time.Unix(unix.Load(), 0).UTC()
		use, exists := tokens[s.id]
		if last.After(use.Last) {
			use.Last = last
		}
		if exists && mayBeUsed(status.LastGood.ByID(s.id), s.key, now) {
			use.Secrets = slices.DeleteFunc(use.Secrets, func(u SecretUse) bool { return u.Key == s.key })
			use.Secrets = append(use.Secrets, SecretUse{s.key, last})
		} else if now.Sub(last) > saveInterval { // one used lately may be newer than the snapshot
			t.recent.Delete(s)
		}
		if exists {
			tokens[s.id] = use
		}
		return true
	})
	t.history.Saved = now
}

// carryOver makes the history's ids those of snapshot. It works in place, since
// a second copy would set the peak memory of a large store.
func (t *Tracker) carryOver(snapshot *shadow.Snapshot, now time.Time) {
	t.mu.Lock()
	born := t.born
	t.born = make(map[string]time.Time)
	t.mu.Unlock()

	if t.history.Tokens == nil {
		t.history.Tokens = make(map[string]Use, snapshot.Len())
	}
	tokens := t.history.Tokens
	maps.DeleteFunc(tokens, func(id string, _ Use) bool { return snapshot.ByID(id) == nil })
	for e := range snapshot.All() {
		if shadow.CheckID(e.ID()) != nil {
			continue
		}
		use, known := tokens[e.ID()]
		if at, isNew := born[e.ID()]; isNew && !at.Before(t.history.Saved) && !at.After(now) {
			use = Use{Since: at}
		} else if isNew { // the clock has jumped since
			use = Use{Since: now}
		} else if !known {
			use = Use{Since: now}
		} else if !t.caughtUp {
			use = use.from(e.Token().Created, now)
		}
		use.Secrets = slices.DeleteFunc(use.Secrets, func(s SecretUse) bool { return !mayBeUsed(e, s.Key, now) })
		tokens[e.ID()] = use
	}
	t.caughtUp = true
}

// mayBeUsed counts every secret of a locked entry, since mending it brings them back.
func mayBeUsed(e *shadow.Entry, key string, now time.Time) bool {
	_, live := e.Credential(key, now)
	return live || e.Fault(now) != nil
}

// from drops what predates a token's creation, which is about an earlier token
// with its id. A creation time in the future is a mistake and tells nothing.
func (u Use) from(created, now time.Time) Use {
	if created.After(now) {
		return u
	}
	if created.After(u.Since) {
		u.Since = created
	}
	if created.Truncate(time.Second).After(u.Last) {
		u.Last, u.Secrets = time.Time{}, nil
	}
	return u
}

// skipTo moves the history on to now, over a time in which nothing was tracked.
func (h *History) skipTo(now time.Time) {
	if length := now.Sub(h.Saved); length < 0 || length > longestPause {
		h.beginAgain(now)
		return
	}
	if len(h.pauses) >= maxPauses {
		// Joining the two oldest can only make the history claim less.
		h.pauses[1].From = h.pauses[0].From
		h.pauses = h.pauses[1:]
	}
	h.pauses, h.Saved = append(h.pauses, pause{h.Saved, now}), now
}

// beginAgain keeps the last uses, but vouches for nothing before now.
func (h *History) beginAgain(now time.Time) {
	for id, use := range h.Tokens {
		use.Since = now
		h.Tokens[id] = use
	}
	h.pauses, h.Saved = nil, now
}
