package transport

import (
	"bytes"
	"context"
	"errors"
	"io"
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
	resting                  // a moment, because its request comes in many small pieces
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
	default:
		if c.request.deadline == 0 {
			c.request.deadline = l.now + IOTimeout
		}
		if c.unparsed {
			l.enqueue(c)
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
	l.server.Handler.Dropped(c.socket.peer(), err.Error())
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

func (c *conn) peer() Peer { return c.socket.peer() }

// evict may be called by any loop. The connection's own loop sees it end, and closes it.
func (c *conn) evict() { c.socket.shutdown() }
