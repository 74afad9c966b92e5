package transport

import (
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	// evictAfter is how long a connection may keep the daemon waiting before a
	// new one, finding the listener full, evicts it.
	evictAfter = time.Second
	// maxRefused bounds the refused connections that are still open.
	maxRefused = 64
	// maxEvicted bounds the evicted connections that their loops have yet to close.
	maxEvicted = 32
	// spareDescriptors are kept from clients, so that the store can always be read.
	spareDescriptors = 64
)

// fullReply is for a connection to a full HTTP listener.
var fullReply = func() []byte {
	const body = `{"error":"too many connections"}` + "\n"
	return fmt.Appendf(nil, "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\n"+
		"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
}()

// ConnectionsPerListener shares the process's limit on open files, which it also
// returns, among its listeners. None gets more than [MaxConnections].
func ConnectionsPerListener(listeners int) (connections int, openFiles uint64, err error) {
	var descriptors syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &descriptors); err != nil {
		return 0, 0, fmt.Errorf("cannot read the limit on open files: %w", err)
	}
	return shareDescriptors(listeners, descriptors.Cur), descriptors.Cur, nil
}

func shareDescriptors(listeners int, descriptors uint64) int {
	share := (max(descriptors, spareDescriptors) - spareDescriptors) / uint64(listeners)
	return int(min(max(share, maxRefused+1)-maxRefused, MaxConnections))
}

// A limit bounds the connections of one listener.
//
// Timeouts alone would not do: whoever reopens connections as they time out, or
// keeps them just alive, could fill the listener for ever. So when it is full,
// the connection that has kept the daemon waiting longest is evicted. A new one
// is refused only if all were opened or answered within evictAfter, or are being
// answered now.
type limit struct {
	size    int
	dropped func(from Peer, cause string)

	mu               sync.Mutex
	slots            map[*slot]struct{}
	refused, evicted int // and still open
}

// A slot is a connection as its limit sees it.
type slot struct {
	// owner is called under the limit's lock, so never after release.
	owner interface {
		peer() Peer
		evict()
	}
	// idleSince is the uptime since which the daemon has waited for the client, to
	// take a reply or to finish a request. Sending part of one does not move it.
	idleSince atomic.Int64
	evicted   atomic.Bool
}

// markBusy exempts the connection from eviction while its request is handled.
func (s *slot) markBusy() { s.idleSince.Store(math.MaxInt64) }

func (s *slot) markIdle(now time.Duration) { s.idleSince.Store(int64(now)) }

func newLimit(size int, dropped func(Peer, string)) *limit {
	return &limit{size: size, dropped: dropped, slots: make(map[*slot]struct{})}
}

// admit takes a new connection, evicting another if it must. One that is refused
// may linger, so that its client reads the reply, unless too many already do.
// Unless both results are false, the slot must be released.
func (l *limit) admit(s *slot, now time.Duration) (admitted, mayLinger bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.slots) < l.size || l.evictOldest(now) {
		s.markIdle(now)
		l.slots[s] = struct{}{}
		return true, false
	}
	l.dropped(s.owner.peer(), "too many connections")
	if l.refused == maxRefused {
		return false, false
	}
	l.refused++
	return false, true
}

func (l *limit) evictOldest(now time.Duration) bool {
	var oldest *slot
	earliest := now - evictAfter
	for s := range l.slots {
		if since := time.Duration(s.idleSince.Load()); since <= earliest {
			oldest, earliest = s, since
		}
	}
	if oldest == nil || l.evicted == maxEvicted {
		return false
	}
	delete(l.slots, oldest)
	l.evicted++
	l.dropped(oldest.owner.peer(), "idle or slow, and evicted for a new connection")
	oldest.evicted.Store(true)
	oldest.owner.evict()
	return true
}

func (l *limit) release(s *slot, refused bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case refused:
		l.refused--
	case s.evicted.Load():
		l.evicted--
	default:
		delete(l.slots, s)
	}
}
