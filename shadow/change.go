package shadow

// A Change is what happened to one id between two snapshots.
type Change struct {
	ID       string
	Old, New *Entry // nil where the id is absent
}

// fields names what differs between two entries that both exist.
func (c Change) fields() []string {
	if c.Old == c.New {
		return nil
	}
	var fields []string
	if c.Old.value != c.New.value {
		fields = differences(c.Old.Token(), c.New.Token())
	}
	if (c.Old.fault == nil) != (c.New.fault == nil) {
		fields = append(fields, "locked")
	}
	return fields
}

// changes lists the ids whose meaning differs. A new layout is no change.
func changes(before, after *Snapshot) []Change {
	var list []Change
	old, new := before.entries, after.entries
	for len(old) > 0 || len(new) > 0 {
		switch {
		case len(new) == 0 || len(old) > 0 && old[0].id < new[0].id:
			list = append(list, Change{ID: old[0].id, Old: old[0]})
			old = old[1:]
		case len(old) == 0 || new[0].id < old[0].id:
			list = append(list, Change{ID: new[0].id, New: new[0]})
			new = new[1:]
		default:
			if c := (Change{ID: old[0].id, Old: old[0], New: new[0]}); len(c.fields()) > 0 {
				list = append(list, c)
			}
			old, new = old[1:], new[1:]
		}
	}
	return list
}
