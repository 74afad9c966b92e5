package shadow

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tokend/tokend/lockfile"
)

var (
	// ErrNoSuchID reports an id that is not in the file.
	ErrNoSuchID = errors.New("no such id")
	// ErrLocked reports an entry that is locked, or an edit that would lock one.
	ErrLocked = errors.New("locked")
)

// A Draft is the file's content while it is being edited. It is valid only
// within the function that receives it.
type Draft struct {
	entries map[string]*Entry
	changed bool
}

// Has reports whether id is in the file, locked or not.
func (d *Draft) Has(id string) bool { return d.entries[id] != nil }

// Get returns a token to change and [Draft.Put] back. It refuses an entry that
// is not understood, since writing that back would drop the fault and bring the
// token to life.
func (d *Draft) Get(id string) (Token, error) {
	e := d.entries[id]
	switch {
	case e == nil:
		return Token{}, fmt.Errorf("%w: %s", ErrNoSuchID, Quote(id))
	case e.fault != nil:
		return Token{}, fmt.Errorf("%s is %w: %w", Quote(id), ErrLocked, e.fault)
	}
	return e.Token(), nil
}

// Put adds t or replaces the entry with its id, and reports whether that changes anything.
func (d *Draft) Put(t Token) (changed bool, err error) {
	e, err := encodeEntry(t)
	if err == nil {
		err = e.Fault(time.Now())
	}
	if err != nil {
		return false, wouldLock(t.ID, err)
	}
	if old := d.entries[t.ID]; old != nil && len(Change{Old: old, New: e}.fields()) == 0 {
		return false, nil
	}
	d.entries[t.ID], d.changed = e, true
	return true, nil
}

// Delete removes an entry, locked or not.
func (d *Draft) Delete(id string) error {
	if !d.Has(id) {
		return fmt.Errorf("%w: %s", ErrNoSuchID, Quote(id))
	}
	delete(d.entries, id)
	d.changed = true
	return nil
}

// Edit changes the file at path, all or nothing. change runs under the writers'
// lock, so it should do no slow work such as hashing. When Edit returns nil, the
// change is on disk and every later request is judged by it.
func Edit(ctx context.Context, path string, change func(*Draft) error) error {
	// Checked before the lock as well, to leave no lock file at a mistyped path.
	if _, err := os.Stat(path); err != nil {
		return fileError(path, err)
	}
	return edit(ctx, path, false, change)
}

// EditOrCreate is like [Edit], but takes a missing file as one without tokens.
func EditOrCreate(ctx context.Context, path string, change func(*Draft) error) error {
	return edit(ctx, path, true, change)
}

func edit(ctx context.Context, path string, create bool, change func(*Draft) error) error {
	return update(ctx, path, func(f *os.File) ([]byte, error) {
		before, err := readForEdit(f)
		if create && f == nil {
			before, err = &Snapshot{byID: map[string]*Entry{}}, nil
		}
		if errors.Is(err, errEmpty) {
			err = fmt.Errorf("%w; restore it, or start afresh with `tokend init`", err)
		}
		if err != nil {
			return nil, fileError(path, err)
		}
		draft := &Draft{entries: maps.Clone(before.byID)}
		if err := change(draft); err != nil || !draft.changed && f != nil {
			return nil, err
		}
		after := &Snapshot{byID: draft.entries, entries: slices.Collect(maps.Values(draft.entries))}
		after.index()
		return encodeSuccessor(before, after)
	})
}

// Init writes a file without tokens where path is missing or empty, and reports
// whether it did. It changes no other file, and fails if that is unusable.
func Init(ctx context.Context, path string) (written bool, err error) {
	err = update(ctx, path, func(f *os.File) ([]byte, error) {
		if _, err := readForEdit(f); !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, errEmpty) {
			return nil, fileError(path, err)
		}
		written = true
		return encodeFile(nil)
	})
	return written && err == nil, err
}

// Replace puts next in place of the file at path, provided that the file is
// still base. Otherwise it fails with [lockfile.ErrChanged].
func Replace(ctx context.Context, path string, base, next *Snapshot) error {
	if next.proxmox {
		return ErrProxmox
	}
	return update(ctx, path, func(f *os.File) ([]byte, error) {
		current, err := readForEdit(f)
		if err == nil && current.digest != base.digest {
			err = lockfile.ErrChanged
		}
		if err != nil {
			return nil, fileError(path, err)
		}
		return encodeSuccessor(current, next)
	})
}

// Bytes returns the snapshot as tokend writes it: sorted, one token a line.
func (s *Snapshot) Bytes() ([]byte, error) {
	if s.proxmox {
		return nil, ErrProxmox
	}
	return encodeFile(s.entries)
}

// update refuses Proxmox's file before it takes the lock. Proxmox has a lock
// file of the same name, whose owner and mode must stay as they are.
func update(ctx context.Context, path string, change func(*os.File) ([]byte, error)) error {
	if isProxmox(path) {
		return fileError(path, ErrProxmox)
	}
	return lockfile.Update(ctx, path, change)
}

// isProxmox leaves every fault of the file to the reading under the lock.
func isProxmox(path string) bool {
	f, err := open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	start := make([]byte, len(fileStart))
	if _, err := f.ReadAt(start, 0); err == nil && string(start) == fileStart {
		return false // tokend wrote it, and a large one should be parsed only once
	}
	snapshot, err := readSnapshot(f)
	return err == nil && snapshot.proxmox
}

func readForEdit(f *os.File) (*Snapshot, error) {
	if f == nil {
		return nil, unix.ENOENT
	}
	snapshot, err := readSnapshot(f)
	if err == nil && snapshot.proxmox {
		return nil, ErrProxmox
	}
	return snapshot, err
}

// encodeSuccessor encodes after, unless it locks an entry that before does not.
func encodeSuccessor(before, after *Snapshot) ([]byte, error) {
	now := time.Now()
	for _, e := range after.entries {
		if fault := e.Fault(now); fault != nil {
			if old := before.byID[e.id]; old == nil || old.Fault(now) == nil {
				return nil, wouldLock(e.id, fault)
			}
		}
	}
	return encodeFile(after.entries)
}

func wouldLock(id string, fault error) error {
	return fmt.Errorf("%s would be %w: %w", Quote(id), ErrLocked, fault)
}
