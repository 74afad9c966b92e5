package verifycache

import (
	"sync"
	"sync/atomic"

	"github.com/puzpuzpuz/xsync/v3"

	"github.com/tokend/tokend/shadow"
)

// A record says that the secret with this tag matches this hash.
type record struct {
	slot  slot
	hash  shadow.Hash
	tag   tag
	used  atomic.Bool // since the clock's hand last came by
	place int32       // in rightTable.clock; guarded by rightTable.mu
}

// touch writes only when it must, so that cores can share a hot record's cache line.
func (r *record) touch() {
	if !r.used.Load() {
		r.used.Store(true)
	}
}

// rightTable holds the secrets that were found right, one record a slot.
//
// Loads take no lock. Inserts only try the lock, and give up if it is held.
// Clearing waits for it. A full table evicts by the clock algorithm.
type rightTable struct {
	records *xsync.MapOf[slot, *record]
	size    int

	mu    sync.Mutex // guards writes to records, and what follows
	clock []*record
	hand  int
}

func newRightTable(size int) *rightTable {
	return &rightTable{records: xsync.NewMapOf[slot, *record](), size: size}
}

func (t *rightTable) load(s slot) *record {
	r, _ := t.records.Load(s)
	return r
}

func (t *rightTable) tryInsert(r *record) (inserted, evicted bool) {
	if !t.mu.TryLock() {
		return false, false
	}
	defer t.mu.Unlock()
	old := t.load(r.slot)
	if evicted = old == nil && len(t.clock) >= t.size; evicted {
		old = t.coldest()
		t.records.Delete(old.slot)
	}
	if old != nil {
		r.place = old.place
		t.clock[r.place] = r
	} else {
		r.place = int32(len(t.clock))
		t.clock = append(t.clock, r)
	}
	t.records.Store(r.slot, r)
	return true, evicted
}

// coldest moves the hand to a record that has not been used since its last pass.
// It stops after one turn, since hits can mark records as fast as it unmarks them.
func (t *rightTable) coldest() (r *record) {
	for range len(t.clock) + 1 {
		t.hand %= len(t.clock)
		r = t.clock[t.hand]
		t.hand++
		if !r.used.Swap(false) {
			break
		}
	}
	return r
}

// clear drops the records of every token that was edited or removed.
func (t *rightTable) clear(changes []shadow.Change) {
	for _, change := range changes {
		if change.Old == nil {
			continue
		}
		old := change.Old.Token()
		t.mu.Lock()
		for _, credential := range append(old.Previous, old.Current) {
			t.remove(slot{change.ID, credential.Key})
		}
		t.mu.Unlock()
	}
}

func (t *rightTable) remove(s slot) {
	r, found := t.records.LoadAndDelete(s)
	if !found {
		return
	}
	end := len(t.clock) - 1
	last := t.clock[end]
	last.place, t.clock[r.place] = r.place, last
	t.clock[end] = nil
	t.clock = t.clock[:end]
}
