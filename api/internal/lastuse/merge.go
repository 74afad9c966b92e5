package lastuse

import (
	"bytes"
	"errors"
	"io"
	"iter"
	"os"
	"slices"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/shadow"
)

// A merge writes the next file from the old one, the store's ids and the recent
// activity. Both lists of ids are sorted, so it holds one id at a time.
type merge struct {
	tracker  *Tracker
	snapshot *shadow.Snapshot
	oldFile  *os.File // nil if there is none

	oldFileErr error             // why oldFile turned out to be unusable
	counts     []countToSubtract // what was written, to subtract once the file is saved
}

type countToSubtract struct {
	activity *activity
	count    int64
}

// WriteTo implements [io.WriterTo], but counts no bytes.
func (m *merge) WriteTo(w io.Writer) (int64, error) {
	out, err := newFileWriter(w, &m.tracker.history)
	if err != nil {
		return 0, err
	}
	unlisted, err := json.Marshal(Use{Since: m.tracker.unlistedSince})
	if err != nil {
		return 0, err
	}
	next, stop := iter.Pull2(m.oldTokens)
	defer stop()
	oldID, oldText, more := next()
	for entry := range m.snapshot.All() {
		id := entry.ID()
		for more && oldID < id {
			oldID, oldText, more = next()
		}
		if shadow.CheckID(id) != nil {
			continue
		}
		text := jsontext.Value(unlisted)
		// Without a use, an id that starts again is like one that is not listed.
		if more && oldID == id && (!m.tracker.restarted || wasUsed(oldText)) {
			text = oldText
		}
		if text, err = m.update(entry, text); err != nil {
			m.oldFileErr = errors.New(fileName + " is damaged")
			return 0, err
		}
		out.add(id, text)
	}
	for more {
		_, _, more = next()
	}
	return 0, errors.Join(m.oldFileErr, out.close())
}

// oldTokens yields the ids of the old file, and then checks that it is the one last saved.
func (m *merge) oldTokens(yield func(string, jsontext.Value) bool) {
	if m.oldFile == nil {
		return
	}
	previous, stopped := "", false
	h, err := scan(io.LimitReader(m.oldFile, maxFileSize), m.oldFile.Name(), func(id string, use jsontext.Value) error {
		if id < previous {
			return errors.New("the ids are out of order")
		}
		if previous, stopped = id, !yield(id, use); stopped {
			return io.EOF
		}
		return nil
	})
	if err == nil && !h.Saved.Equal(m.tracker.onDisk) {
		err = errors.New(m.oldFile.Name() + " was replaced by another program")
	}
	if !stopped {
		m.oldFileErr = err
	}
}

func wasUsed(text jsontext.Value) bool { return bytes.Contains(text, []byte(`"last"`)) }

// update returns the JSON of an id's use. Most ids have not been used since the last
// save, and are not decoded.
func (m *merge) update(entry *shadow.Entry, text jsontext.Value) (jsontext.Value, error) {
	t, id := m.tracker, entry.ID()
	var count int64
	a, active := t.recent.Load(id)
	if active {
		count = a.unsaved.Load()
	}
	since, isNew := t.newTokens[id]
	if count == 0 && !isNew && !((t.resumed || t.restarted) && wasUsed(text)) {
		return text, nil
	}

	use := Use{Since: since}
	if !isNew {
		if err := json.Unmarshal(text, &use); err != nil {
			return nil, err
		}
		if t.restarted {
			use.Since, use.Uses = t.unlistedSince, 0
		}
		if t.resumed {
			use = use.sinceCreation(entry.Token().Created, t.history.Saved)
		}
	}
	if count > 0 {
		use.add(a, count, entry, t.history.Saved)
		m.counts = append(m.counts, countToSubtract{a, count})
	}
	return json.Marshal(use)
}

// add records count acceptances at the times in a, and drops secrets that have ended.
func (u *Use) add(a *activity, count int64, entry *shadow.Entry, now time.Time) {
	u.Uses += uint64(count)
	for s := a.secrets.Load(); s != nil; s = s.next {
		unix := s.last.Load()
		if unix == 0 {
			continue // its first touch is under way
		}
		last := time.Unix(unix, 0).UTC()
		if last.After(u.Last) {
			u.Last = last
		}
		u.Secrets = slices.DeleteFunc(u.Secrets, func(old SecretUse) bool { return old.Key == s.key })
		u.Secrets = append(u.Secrets, SecretUse{s.key, last})
	}
	// A locked entry keeps every secret, since fixing it brings them back.
	u.Secrets = slices.DeleteFunc(u.Secrets, func(s SecretUse) bool {
		_, live := entry.Credential(s.Key, now)
		return !live && entry.Fault(now) == nil
	})
}

// sinceCreation drops the use that predates a token's creation, which is about an
// earlier token with its id. A creation time in the future is a mistake and tells
// nothing.
func (u Use) sinceCreation(created, now time.Time) Use {
	if created.After(now) {
		return u
	}
	if created.After(u.Since) {
		u.Since = created
	}
	if created.Truncate(time.Second).After(u.Last) {
		return Use{Since: u.Since}
	}
	return u
}
