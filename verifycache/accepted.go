package verifycache

import (
	"strings"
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
	used  atomic.Bool // since eviction last considered this record
	index int32       // in acceptedSecrets.clock; guarded by acceptedSecrets.mu
}

// newRecord copies the slot's strings, which may be part of a snapshot's text
// and would keep all of that in memory.
func newRecord(s slot, hash shadow.Hash, t tag) *record {
	return &record{slot: slot{strings.Clone(s.id), strings.Clone(s.key)}, hash: hash, tag: t}
}

// touch marks the record as used. It writes only when it must, so that cores
// can share a hot record's cache line.
func (r *record) touch() {
	if !r.used.Load() {
		r.used.Store(true)
	}
}

// acceptedSecrets holds the secrets that matched their hash, one record a slot.
//
// Loads take no lock. A full table evicts by the clock algorithm, which
// approximates "least recently used".
type acceptedSecrets struct {
	records *xsync.MapOf[slot, *record]
	size    int

	mu    sync.Mutex // guards writes to records, and what follows
	clock []*record
	hand  int
}

func newAcceptedSecrets(size int) *acceptedSecrets {
	return &acceptedSecrets{records: xsync.NewMapOf[slot, *record](), size: size}
}

func (t *acceptedSecrets) load(s slot) *record {
	r, _ := t.records.Load(s)
	return r
}

// tryInsert gives up if the lock is held.
func (t *acceptedSecrets) tryInsert(r *record) (inserted, evicted bool) {
	if !t.mu.TryLock() {
		return false, false
	}
	defer t.mu.Unlock()
	return true, t.put(r)
}

func (t *acceptedSecrets) insert(r *record) (evicted bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.put(r)
}

// put needs t.mu held.
func (t *acceptedSecrets) put(r *record) (evicted bool) {
	old := t.load(r.slot)
	if evicted = old == nil && len(t.clock) >= t.size; evicted {
		old = t.coldest()
		t.records.Delete(old.slot)
	}
	if old != nil {
		r.index = old.index
		t.clock[r.index] = r
	} else {
		r.index = int32(len(t.clock))
		t.clock = append(t.clock, r)
	}
	t.records.Store(r.slot, r)
	return evicted
}

// coldest moves the hand to a record that has not been used since its last pass.
// It stops after one full pass, since hits can mark records as fast as it unmarks them.
func (t *acceptedSecrets) coldest() (r *record) {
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
func (t *acceptedSecrets) clear(changes []shadow.Change) {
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

func (t *acceptedSecrets) remove(s slot) {
	r, found := t.records.LoadAndDelete(s)
	if !found {
		return
	}
	end := len(t.clock) - 1
	last := t.clock[end]
	last.index, t.clock[r.index] = r.index, last
	t.clock[end] = nil
	t.clock = t.clock[:end]
}
