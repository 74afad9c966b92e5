package shadow

import (
	"maps"
	"slices"
	"strings"
)

// A Change is what happened to one id between two snapshots.
type Change struct {
	ID       string
	Old, New *Entry // nil where the id is absent
}

// Fields names what differs in meaning between two entries that both exist.
func (c Change) Fields() []string {
	var fields []string
	if c.Old.JSON() != c.New.JSON() {
		fields = differences(c.Old.Token(), c.New.Token())
	}
	if (c.Old.lastingFault() == nil) != (c.New.lastingFault() == nil) {
		fields = append(fields, "locked")
	}
	return fields
}

// onlyLayout reports whether the entry is spelled differently and means the same.
func (c Change) onlyLayout() bool { return c.Old != nil && c.New != nil && len(c.Fields()) == 0 }

// onlyEndsConflict reports whether the entry means the same, and is no longer locked by another.
func (c Change) onlyEndsConflict() bool {
	return c.Old != nil && c.New != nil && c.Old.inConflict && c.Old.fields().fault == nil &&
		slices.Equal(c.Fields(), []string{"locked"})
}

// Changes lists, in order, the ids whose entries differ in their text, or that
// are locked by another entry in only one of the snapshots. If after was made
// from before, its cost is in proportion to what changed.
func Changes(before, after *Snapshot) []Change {
	list := textChanges(before, after)
	byID := func(c Change, id string) int { return strings.Compare(c.ID, id) }
	edited := list
	for _, id := range slices.AppendSeq(slices.Collect(maps.Keys(before.conflicts)), maps.Keys(after.conflicts)) {
		_, listed := slices.BinarySearchFunc(edited, id, byID)
		if !listed && (before.conflicts[id] == nil || after.conflicts[id] == nil) {
			list = append(list, Change{id, before.ByID(id), after.ByID(id)})
		}
	}
	slices.SortFunc(list, func(a, b Change) int { return byID(a, b.ID) })
	return list
}

// textChanges lists, in order, the ids whose lines differ.
func textChanges(before, after *Snapshot) (list []Change) {
	removed, added := differingChunks(before.chunks, after.chunks)
	old, new := before.entriesOf(removed), after.entriesOf(added)
	for len(old) > 0 || len(new) > 0 {
		switch {
		case len(new) == 0 || len(old) > 0 && old[0].ID() < new[0].ID():
			list = append(list, Change{ID: old[0].ID(), Old: old[0]})
			old = old[1:]
		case len(old) == 0 || new[0].ID() < old[0].ID():
			list = append(list, Change{ID: new[0].ID(), New: new[0]})
			new = new[1:]
		default:
			if old[0].line != new[0].line {
				list = append(list, Change{ID: old[0].ID(), Old: old[0], New: new[0]})
			}
			old, new = old[1:], new[1:]
		}
	}
	return list
}

func (s *Snapshot) entriesOf(chunks []*chunk) (entries []*Entry) {
	for _, ch := range chunks {
		for i := range ch.entries {
			entries = append(entries, s.withConflict(&ch.entries[i]))
		}
	}
	return entries
}
