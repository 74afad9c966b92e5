package verifycache

import (
	"strings"
	"sync"
	"sync/atomic"

	"github.com/puzpuzpuz/xsync/v3"

	"github.com/tokend/tokend/shadow"
)

// A cacheEntry says that the secret with this HMAC tag matches this stored hash.
type cacheEntry struct {
	secretID secretID
	hash     shadow.Hash
	tag      tag
	used     atomic.Bool // since eviction last considered this entry
	index    int32       // in acceptedSecrets.clock; guarded by acceptedSecrets.mu
}

// newCacheEntry copies the texts, which would otherwise keep a part of an old snapshot in memory.
func newCacheEntry(s secretID, hash shadow.Hash, t tag) *cacheEntry {
	return &cacheEntry{secretID: secretID{strings.Clone(s.id), strings.Clone(s.key)}, hash: hash.Clone(), tag: t}
}

// touch marks the entry as used. It writes only when it must, so that cores
// can share a hot entry's cache line.
func (r *cacheEntry) touch() {
	if !r.used.Load() {
		r.used.Store(true)
	}
}

// acceptedSecrets holds the secrets that matched their hash, one entry for each secretID.
//
// Loads take no lock. A full table evicts by the clock algorithm, which
// approximates "least recently used".
type acceptedSecrets struct {
	entries *xsync.MapOf[secretID, *cacheEntry]
	size    int

	mu    sync.Mutex // guards writes to entries, and what follows
	clock []*cacheEntry
	hand  int
}

func newAcceptedSecrets(size int) *acceptedSecrets {
	return &acceptedSecrets{entries: xsync.NewMapOf[secretID, *cacheEntry](), size: size}
}

func (t *acceptedSecrets) load(s secretID) *cacheEntry {
	r, _ := t.entries.Load(s)
	return r
}

// tryInsert gives up if the lock is held.
func (t *acceptedSecrets) tryInsert(r *cacheEntry) (inserted, evicted bool) {
	if !t.mu.TryLock() {
		return false, false
	}
	defer t.mu.Unlock()
	return true, t.put(r)
}

func (t *acceptedSecrets) insert(r *cacheEntry) (evicted bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.put(r)
}

// put needs t.mu held.
func (t *acceptedSecrets) put(r *cacheEntry) (evicted bool) {
	old := t.load(r.secretID)
	if evicted = old == nil && len(t.clock) >= t.size; evicted {
		old = t.coldest()
		t.entries.Delete(old.secretID)
	}
	if old != nil {
		r.index = old.index
		t.clock[r.index] = r
	} else {
		r.index = int32(len(t.clock))
		t.clock = append(t.clock, r)
	}
	t.entries.Store(r.secretID, r)
	return evicted
}

// coldest moves the hand to an entry that has not been used since its last pass.
// It stops after one full pass, since hits can mark entries as fast as it unmarks them.
func (t *acceptedSecrets) coldest() (r *cacheEntry) {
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

// clear drops the entries of every token that was edited or removed.
func (t *acceptedSecrets) clear(changes []shadow.Change) {
	for _, change := range changes {
		if change.Old == nil {
			continue
		}
		old := change.Old.Token()
		t.mu.Lock()
		for _, credential := range append(old.Previous, old.Current) {
			t.remove(secretID{change.ID, credential.Key})
		}
		t.mu.Unlock()
	}
}

func (t *acceptedSecrets) remove(s secretID) {
	r, found := t.entries.LoadAndDelete(s)
	if !found {
		return
	}
	end := len(t.clock) - 1
	last := t.clock[end]
	last.index, t.clock[r.index] = r.index, last
	t.clock[end] = nil
	t.clock = t.clock[:end]
}
