package verifycache

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tokend/tokend/shadow"
)

const (
	maxWait = 5 * time.Second
	// laneMemory is what one lane's running hashes may need together. A single
	// hash at its cost ceiling needs about as much, and runs alone.
	laneMemory = 256 << 20

	tokenLaneLength = 4096 // one for each of the daemon's connections
	otherLaneLength = 256
	// With the cache off, each of a token's callers needs a place of its own.
	tokenPlacesPerID = 128
	otherPlacesPerID = 32
)

var errQueueFull = errors.New("the hash queue is full")

// A queue bounds the workers, the memory and the waiting time of all hashing.
// Its two lanes share nothing, so guesses at other secrets, for which anybody
// can cause a hash, never stand in front of generated tokens.
type queue struct {
	tokens, others *lane
	hashes         atomic.Uint64
	onHash         func(scheme string, took time.Duration)
}

func newQueue(cores int, onHash func(string, time.Duration)) *queue {
	// Guesses, be they at other secrets or at one KEY, leave cores for cache hits.
	half := max(cores/2, 1)
	return &queue{
		tokens: newLane(laneLimits{workers: cores, places: tokenLaneLength, workersPerID: half, placesPerID: tokenPlacesPerID}),
		others: newLane(laneLimits{workers: half, places: otherLaneLength, workersPerID: half, placesPerID: otherPlacesPerID}),
		onHash: onHash,
	}
}

// A lane serves ids in turn: a hash waits first behind those of its own id, and
// only then for a worker, so a flood at one id delays another by one hash.
type lane struct {
	limits          laneLimits
	workers, memory *semaphore.Weighted

	mu     sync.Mutex
	places int
	byID   map[string]*idQueue
}

// laneLimits count a hash as holding a place both while it waits and while it runs.
type laneLimits struct{ workers, places, workersPerID, placesPerID int }

type idQueue struct {
	places int // guarded by lane.mu
	turns  *semaphore.Weighted
}

func newLane(limits laneLimits) *lane {
	return &lane{
		limits:  limits,
		workers: semaphore.NewWeighted(int64(limits.workers)), memory: semaphore.NewWeighted(laneMemory),
		byID: make(map[string]*idQueue),
	}
}

func (l *lane) depth() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.places
}

// A place in a lane is the right to call hash, which must happen exactly once.
type place struct {
	queue  *queue
	lane   *lane
	own    *idQueue
	id     string
	stored shadow.Hash
	decoy  bool
}

// join never waits.
func (q *queue) join(c claim) (place, error) {
	l := q.others
	if c.key != "" {
		l = q.tokens
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	own := l.byID[c.id]
	if l.places >= l.limits.places || own != nil && own.places >= l.limits.placesPerID {
		return place{}, errQueueFull
	}
	if own == nil {
		own = &idQueue{turns: semaphore.NewWeighted(int64(l.limits.workersPerID))}
		l.byID[c.id] = own
	}
	l.places++
	own.places++
	return place{queue: q, lane: l, own: own, id: c.id, stored: c.hash, decoy: c.decoy}, nil
}

// hash waits for its turn and checks secret. Once begun, a hash runs to its end.
func (p place) hash(ctx context.Context, secret []byte) (right bool, err error) {
	defer p.leave()
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	for _, need := range []struct {
		from   *semaphore.Weighted
		amount int64
	}{{p.own.turns, 1}, {p.lane.workers, 1}, {p.lane.memory, min(p.stored.Memory(), laneMemory)}} {
		if err := need.from.Acquire(ctx, need.amount); err != nil {
			return false, err
		}
		defer need.from.Release(need.amount)
	}

	p.queue.hashes.Add(1)
	began := time.Now()
	right = p.stored.Verify(secret)
	if p.queue.onHash != nil {
		p.queue.onHash(p.stored.Scheme(), time.Since(began))
	}
	return right && !p.decoy, nil
}

func (p place) leave() {
	p.lane.mu.Lock()
	defer p.lane.mu.Unlock()
	p.lane.places--
	if p.own.places--; p.own.places == 0 {
		delete(p.lane.byID, p.id)
	}
}
