package transport

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// lingerTime is how long a client may go on sending after its last reply.
	lingerTime = time.Second
	// maxIdleBuffer is the most memory that a connection keeps between requests.
	maxIdleBuffer = 8 << 10
)

// A state says what a connection is waiting for.
type state uint8

const (
	reading     state = iota // a request, or the rest of one
	resting                  // its turn, because it sends many requests at once or one in many pieces
	waiting                  // a goroutine, which may use its descriptor and its input
	writing                  // room in the socket for its replies
	lingering                // the client's close, after the last reply
	handshaking              // TLS, on a goroutine
	closed
)

// A conn is a client's connection. All but its slot belongs to one loop.
type conn struct {
	socket   socket
	acceptor *acceptor
	slot     slot
	refused  bool // the listener was full, so it has no slot and gets only fullReply

	state    state
	watched  uint32
	queued   bool
	deadline time.Duration // of the present state; zero for none

	input    bytes.Buffer // read and not yet answered
	unparsed bool         // input may hold a whole request
	ended    bool         // the client will send no more
	request  progress

	answered  bool // at least once
	lastReply bool // close once the output is sent
	linger    bool // the client may be sending what will never be read

	cancel context.CancelFunc // ends the handler's wait
	probed bool               // the first byte of the next reply has been sent
}

// receive reads from c, unless earlier input is still to be answered, and
// reports whether there is anything new to parse.
func (l *loop) receive(c *conn) bool {
	if c.state != reading {
		return false
	}
	if !c.unparsed {
		before := c.input.Len()
		err := c.socket.receive(&c.input, l.input[:])
		c.ended = c.ended || errors.Is(err, io.EOF)
		c.unparsed = c.input.Len() > before || c.ended
		if err != nil && !c.ended || c.ended && (c.input.Len() == 0 || c.slot.evicted.Load()) {
			l.close(c)
			return false
		}
	}
	if !c.unparsed {
		l.awaitRequest(c)
	}
	return c.unparsed
}

// send writes replies after any that are pending, and moves c to its next state.
func (l *loop) send(c *conn, replies []byte) {
	switch err := c.socket.send(replies); {
	case err != nil:
		l.close(c)
	case len(c.socket.pending) > 0:
		if c.state != writing {
			l.enter(c, writing, writable, l.now+IOTimeout)
		}
	case !c.lastReply:
		l.awaitRequest(c)
	case c.linger:
		// Closing with bytes unread resets the connection, and most clients would
		// report that and never read the reply that explains it.
		c.socket.closeWrite()
		c.input = bytes.Buffer{}
		l.enter(c, lingering, readable, l.now+lingerTime)
	default:
		l.close(c)
	}
}

// awaitRequest waits for the next request, or for the rest of this one.
func (l *loop) awaitRequest(c *conn) {
	if c.input.Len() == 0 && c.input.Cap() > maxIdleBuffer {
		c.input = bytes.Buffer{}
	}
	switch {
	case c.input.Len() == 0 && c.ended:
		l.close(c)
	case c.input.Len() == 0 && c.answered && l.draining:
		l.close(c)
	case c.input.Len() == 0 && c.answered:
		l.enter(c, reading, readable, l.now+IdleTimeout)
	case c.unparsed:
		l.enter(c, resting, hungUp, 0)
		l.pipelines = append(l.pipelines, c)
	default:
		if c.request.deadline == 0 {
			c.request.deadline = l.now + IOTimeout
		}
		l.enter(c, reading, readable, c.request.deadline)
	}
}

func (l *loop) enter(c *conn, s state, events uint32, deadline time.Duration) {
	c.state, c.deadline = s, deadline
	if deadline != 0 {
		l.nextSweep = min(l.nextSweep, deadline)
	}
	l.watch(c, events)
}

func (l *loop) watch(c *conn, events uint32) {
	err := l.poller.watch(c.socket.fd, c.watched, events)
	if err == nil {
		c.watched = events
		return
	}
	// Nothing will be heard of c again, so the next sweep ends it.
	l.server.Handler.Dropped(c.peer(), err.Error())
	c.socket.shutdown()
	c.deadline, l.nextSweep = l.now, l.now
}

// close must not be called while a goroutine has c: the descriptor's number
// could be reused, and the goroutine would take another client for its own.
func (l *loop) close(c *conn) {
	c.state = closed
	delete(l.conns, c.socket.fd)
	if !l.stopped {
		// A child process between fork and exec shares the socket, which would
		// then stay in the set after it is closed here.
		_ = l.poller.watch(c.socket.fd, c.watched, notWatched)
	}
	c.close()
}

func (c *conn) close() {
	c.acceptor.limit.release(&c.slot, c.refused)
	c.socket.endTLS()
	unix.Close(c.socket.fd)
	c.acceptor.server.open.Done()
}

func (c *conn) peer() Peer { return Peer{socket: &c.socket} }

// evict may be called by any loop. The connection's own loop sees it end, and closes it.
func (c *conn) evict() { c.socket.shutdown() }

const (
	// sweepInterval is the least time between two searches for passed deadlines.
	sweepInterval = 100 * time.Millisecond
	// drainGrace is how long a new connection has to begin its request once shutdown has begun.
	drainGrace = 5 * time.Second
)

var errTimeout = &badRequest{http.StatusRequestTimeout, "the request did not arrive within " + IOTimeout.String()}

// sweep ends the connections whose deadlines have passed.
func (l *loop) sweep() {
	l.nextSweep = l.now + time.Hour
	for _, c := range l.conns {
		switch {
		case c.deadline == 0:
		case c.deadline <= l.now:
			l.expire(c)
		default:
			l.nextSweep = min(l.nextSweep, c.deadline)
		}
	}
	l.nextSweep = max(l.nextSweep, l.now+sweepInterval)
}

func (l *loop) expire(c *conn) {
	c.deadline = 0
	// Some clients send an empty line after a body. It begins no request.
	idle := c.answered && len(skipEmptyLines(c.input.Bytes())) == 0 || l.draining && c.input.Len() == 0
	switch {
	case c.state == handshaking:
		c.socket.shutdown()
		l.wakeHandshake(c)
	case c.state == waiting: // it is closed when it comes back
	case c.state != reading, idle:
		l.close(c)
	case c.acceptor.Role == Saslauthd:
		l.server.Handler.Dropped(c.peer(), "saslauthd: "+errTimeout.cause)
		l.close(c)
	default:
		_ = l.parse(c, l.exchange) // the log may want its headers
		l.reject(c, l.exchange, errTimeout)
		l.send(c, l.output)
		l.output = l.output[:0]
	}
}

// drain closes the idle connections, and makes each other's next reply its last.
func (l *loop) drain() {
	l.draining = true
	for _, c := range l.conns {
		switch {
		case c.state == reading && c.answered:
			l.enqueue(c) // a request may have just arrived
		case c.state == reading && c.input.Len() == 0, c.state == handshaking:
			c.request.deadline = min(c.request.deadline, l.now+drainGrace)
			l.enter(c, c.state, c.watched, c.request.deadline)
		}
	}
}

// stop ends the loop, and the connections that have outlasted the drain.
func (l *loop) stop() {
	l.stopped = true
	for _, c := range l.conns {
		c.deadline = 0
		c.socket.shutdown()
		switch {
		case c.state == handshaking:
			l.wakeHandshake(c)
		case c.state != waiting:
			l.close(c)
		case c.cancel != nil:
			c.cancel()
		}
	}
}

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
