package verifycache

import (
	"encoding/binary"
	"sync"
	"sync/atomic"

	"github.com/tokend/tokend/shadow"
)

const wrongTableSize = 4096

// An attempt is one secret tried against one stored hash. Its result is the same
// for ever, which is what makes it safe to remember and to share.
type attempt struct {
	tag  tag
	hash shadow.Hash
	// A decoy's result is "wrong" whatever the hash says. Were it not kept apart,
	// it would refuse the right secret of an id that is later given that hash.
	decoy bool
}

// A cache is everything that is known under one HMAC key. A flush replaces it
// whole, so work that was under way lands in a cache that nobody asks any more.
//
// Lock order: mu, then the queue's locks. right's lock is taken alone.
type cache struct {
	*tagger
	right *rightTable
	// wrong is a table of its own so that guessing cannot evict right secrets.
	// The tag picks the place, and a newer attempt overwrites an older one.
	wrong [wrongTableSize]atomic.Pointer[attempt]

	mu      sync.Mutex
	flights map[attempt]*flight
}

func newCache(size int) *cache {
	return &cache{tagger: newTagger(), right: newRightTable(size), flights: make(map[attempt]*flight)}
}

// lookup takes no lock.
func (c *cache) lookup(s slot, a attempt) (right, known bool) {
	if r := c.right.load(s); r != nil && r.hash == a.hash && !a.decoy {
		if r.tag.equal(a.tag) {
			r.touch()
			return true, true
		}
		// Only one generated token matches a hash. That is not so for other
		// secrets: bcrypt reads 72 bytes, and SCRAM normalises.
		if s.key != "" {
			return false, true
		}
	}
	w := c.wrongPlace(a).Load()
	return false, w != nil && w.tag.equal(a.tag) && w.hash == a.hash && w.decoy == a.decoy
}

func (c *cache) wrongPlace(a attempt) *atomic.Pointer[attempt] {
	return &c.wrong[binary.LittleEndian.Uint32(a.tag[:])%wrongTableSize]
}
