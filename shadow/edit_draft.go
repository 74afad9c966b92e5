package shadow

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tokend/tokend/shadow/secret"
)

var (
	// ErrNoSuchID reports an id that is not in the file.
	ErrNoSuchID = errors.New("no such id")
	// ErrLocked reports an entry that is locked, or an edit that would lock one.
	ErrLocked = errors.New("locked")
)

// A Draft is a snapshot that is being edited. One that [Edit] hands out is valid
// only within the function that receives it. It is not safe for concurrent use.
//
// Two rules hold for every edit. It locks no entry that was not locked before. And it
// makes no locked entry usable unless it names that entry: if it removes one of two
// entries that lock each other, it disables the other.
type Draft struct {
	base *Snapshot
	// checked holds the edits that have passed those rules, and unchecked the ones
	// made since. A nil entry stands for a deletion.
	checked, unchecked map[string]*Entry
	// putWith holds, for each lookup name, the ids that were ever put with it.
	putWith map[string][]string
}

// Draft starts an edit of s, which itself stays as it is.
func (s *Snapshot) Draft() *Draft {
	return &Draft{base: s, checked: map[string]*Entry{}, unchecked: map[string]*Entry{}, putWith: map[string][]string{}}
}

// Format prints no entry, whatever the verb, so that hashes cannot reach a log by accident.
func (d *Draft) Format(f fmt.State, _ rune) { fmt.Fprint(f, "draft of a ", d.base) }

// before and after return an entry without and with the unchecked edits. They disregard conflicts.
func (d *Draft) before(id string) *Entry {
	if e, edited := d.checked[id]; edited {
		return e
	}
	return d.base.stored(id)
}

func (d *Draft) after(id string) *Entry {
	if e, edited := d.unchecked[id]; edited {
		return e
	}
	return d.before(id)
}

// holdersIn returns a function like [index.holders] for d.before or d.after.
func (d *Draft) holdersIn(state func(id string) *Entry) func(name string) []*Entry {
	return func(name string) (entries []*Entry) {
		ids := slices.Clip(d.putWith[name])
		for _, e := range d.base.index.holders(name) {
			ids = append(ids, e.ID())
		}
		for _, id := range ids {
			if e := state(id); e != nil && e.lists(name) {
				entries = append(entries, e)
			}
		}
		return sortedByID(entries)
	}
}

// Base returns the snapshot that the draft was made from.
func (d *Draft) Base() *Snapshot { return d.base }

// Edited returns, in order, the ids that have been put or deleted so far.
func (d *Draft) Edited() []string {
	ids := slices.AppendSeq(slices.Collect(maps.Keys(d.checked)), maps.Keys(d.unchecked))
	slices.Sort(ids)
	return slices.Compact(ids)
}

// Pending lists, in order, the edits of the [Draft.Try] that is running. Its entries disregard conflicts.
func (d *Draft) Pending() (changes []Change) {
	for _, id := range slices.Sorted(maps.Keys(d.unchecked)) {
		if c := (Change{id, d.before(id), d.after(id)}); c.Old != c.New {
			changes = append(changes, c)
		}
	}
	return changes
}

// Has reports whether id is in the file, locked or not.
func (d *Draft) Has(id string) bool { return d.after(id) != nil }

// Entry returns the entry with that id as it now stands, or nil.
func (d *Draft) Entry(id string) *Entry {
	if e := d.after(id); e != nil {
		return withConflict(e, d.holdersIn(d.after))
	}
	return nil
}

// Get returns a token to change and [Draft.Put] back. It refuses an entry that is not
// understood, since writing that back would drop the fault and unlock the token.
func (d *Draft) Get(id string) (Token, error) {
	// Halfway through moving a token to another id, both hold it. Only the end of the edit counts.
	if e := d.before(id); e == nil || !withConflict(e, d.holdersIn(d.before)).inConflict {
		return tokenOf(id, d.after(id))
	}
	return tokenOf(id, d.Entry(id))
}

func tokenOf(id string, e *Entry) (Token, error) {
	switch {
	case e == nil:
		return Token{}, NoSuchID(id)
	case e.lastingFault() != nil:
		return Token{}, fmt.Errorf("%s is %w: %w", secret.Quote(id), ErrLocked, e.lastingFault())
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
	if (Change{Old: d.Entry(t.ID), New: e}).onlyLayout() {
		return false, nil
	}
	d.set(e)
	return true, nil
}

func (d *Draft) set(e *Entry) {
	d.unchecked[e.ID()] = e
	for _, c := range e.Credentials() {
		if name := c.lookupName(); name != "" {
			d.putWith[name] = append(d.putWith[name], e.ID())
		}
	}
}

// Disable switches a token off, and reports whether it was on. Unlike Get and
// Put, it also works on a locked entry that time, or the removal of another
// entry, would unlock.
func (d *Draft) Disable(id string) (changed bool, err error) {
	t, err := tokenOf(id, d.after(id))
	if err != nil || t.Disabled {
		return false, err
	}
	t.Disabled = true
	e, err := encodeEntry(t)
	if err != nil {
		return false, wouldLock(id, err)
	}
	d.set(e)
	return true, nil
}

// Delete removes an entry, locked or not.
func (d *Draft) Delete(id string) error {
	if !d.Has(id) {
		return NoSuchID(id)
	}
	d.unchecked[id] = nil
	return nil
}

// Replace makes the draft's entries those of next, as when a person has edited a copy of
// the file. The edit names the entries whose text differs, but a new layout alone makes
// no locked entry usable.
func (d *Draft) Replace(next *Snapshot) error {
	if next.proxmox {
		return ErrProxmox
	}
	ids := d.Edited()
	for _, c := range textChanges(d.base, next) {
		if !c.onlyEndsConflict() {
			ids = append(ids, c.ID)
		}
	}
	for _, id := range ids {
		if e := next.stored(id); e != nil {
			d.set(e)
		} else {
			d.unchecked[id] = nil
		}
	}
	return nil
}

// Try runs change, which edits d, as an edit of its own. If change fails or would lock
// an entry, Try undoes it and returns the error. Otherwise it returns the ids that it
// had to disable, because the edit would have made them usable. Several edits can thus
// share one draft and one write, and fail one by one.
func (d *Draft) Try(change func() error) (disabled []string, err error) {
	if _, err := d.check(); err != nil {
		return nil, err
	}
	if err = change(); err == nil {
		disabled, err = d.check()
	}
	clear(d.unchecked)
	return disabled, err
}

// Snapshot returns the result of the edit. If nothing was changed, that is the
// snapshot which the draft was made from.
func (d *Draft) Snapshot() (*Snapshot, error) {
	if len(d.unchecked) > 0 { // work on a copy, so that Try can still undo these
		d = &Draft{d.base, maps.Clone(d.checked), maps.Clone(d.unchecked), d.putWith}
	}
	if _, err := d.check(); err != nil {
		return nil, err
	}
	if len(d.checked) == 0 {
		return d.base, nil
	}
	next, err := d.base.apply(d.checked)
	if err != nil {
		return nil, err
	}
	return next, next.fileText().checkSize()
}

// check applies the two rules to the unchecked edits, which then count as checked.
func (d *Draft) check() (disabled []string, err error) {
	now := time.Now()
	holdersBefore, holdersAfter := memoize(d.holdersIn(d.before)), memoize(d.holdersIn(d.after))
	for _, id := range d.affected(holdersBefore) {
		old, e := d.before(id), d.after(id)
		if e == nil {
			continue
		}
		if e = withConflict(e, holdersAfter); old != nil {
			old = withConflict(old, holdersBefore)
		}
		if fault := e.Fault(now); fault != nil && (old == nil || old.Fault(now) == nil) {
			return nil, wouldLock(id, fault)
		}
		if _, named := d.unchecked[id]; !named && old.inConflict && e.lastingFault() == nil && !e.Disabled() {
			disabled = append(disabled, id)
		}
	}
	for _, id := range disabled {
		if _, err := d.Disable(id); err != nil {
			return nil, err
		}
	}
	maps.Copy(d.checked, d.unchecked)
	clear(d.unchecked)
	return disabled, nil
}

// affected returns the ids of the unchecked edits, and then those of the other
// entries that have a token which one of these edits adds or removes.
func (d *Draft) affected(holders func(name string) []*Entry) []string {
	names, others := make(map[string]bool), make(map[string]bool)
	for id, edited := range d.unchecked {
		for _, e := range []*Entry{d.before(id), edited} {
			if e != nil {
				for _, c := range e.Credentials() {
					names[c.lookupName()] = true
				}
			}
		}
	}
	delete(names, "")
	for name := range names {
		for _, e := range holders(name) {
			if _, named := d.unchecked[e.ID()]; !named {
				others[e.ID()] = true
			}
		}
	}
	return append(slices.Sorted(maps.Keys(d.unchecked)), slices.Sorted(maps.Keys(others))...)
}

func wouldLock(id string, fault error) error {
	return fmt.Errorf("%s would be %w: %w", secret.Quote(id), ErrLocked, fault)
}
