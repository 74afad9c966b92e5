package transport

import (
	"bytes"
	"net/http"
	"time"
)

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
	idle := c.answered && len(bytes.Trim(c.input.Bytes(), "\r\n")) == 0 || l.draining && c.input.Len() == 0
	switch {
	case c.state == handshaking:
		c.socket.shutdown()
		l.wakeHandshake(c)
	case c.state == waiting: // it is closed when it comes back
	case c.state != reading, idle:
		l.close(c)
	case c.acceptor.Saslauthd:
		l.server.Handler.Dropped(c.peer(), "saslauthd: "+errTimeout.cause)
		l.close(c)
	default:
		x := l.takeExchange()
		_ = l.parse(c, x) // the log may want its headers
		l.output = l.output[:0]
		l.reject(c, x, errTimeout)
		l.send(c, l.output)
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
