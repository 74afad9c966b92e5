package transport

import "time"

// Each piece of a request means parsing all of it again, so a client could spend
// one byte to cost the loop 64 KiB of work. After promptPieces small ones, its
// connection rests between reads, twice as long each time.
const (
	promptPieces = 16
	smallPiece   = readSize / 2
	firstRest    = 5 * time.Millisecond
	longestRest  = time.Second
)

// progress is what is known of a request that is still arriving.
type progress struct {
	deadline  time.Duration
	continued bool // "100 Continue" has been sent

	size, pieces int
	rest         time.Duration // the latest
}

// addPiece notes that the request is still incomplete at size bytes, and returns
// how long to wait before reading more. That is never past the deadline.
func (p *progress) addPiece(size int, now time.Duration) time.Duration {
	small := size-p.size < smallPiece
	if p.size = size; !small {
		return 0
	}
	if p.pieces++; p.pieces <= promptPieces {
		return 0
	}
	p.rest = min(max(2*p.rest, firstRest), longestRest)
	return max(min(p.rest, p.deadline-now), 0)
}

// rest stops reading c for a while.
func (l *loop) rest(c *conn, d time.Duration) {
	l.enter(c, resting, hungUp, 0)
	time.AfterFunc(d, func() {
		l.post(func() {
			if c.state == resting {
				l.awaitRequest(c)
				l.enqueue(c) // to be read before the next sweep
			}
		})
	})
}
