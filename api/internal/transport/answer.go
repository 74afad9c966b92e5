package transport

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/tokend/tokend/api/internal/saslauthd"
)

// answer replies to the requests in c's input, in order, until one is incomplete
// or must wait. If that wait is for a batch that has not begun, answer leaves c
// waiting and reports false. The caller must then call flush.
func (l *loop) answer(c *conn, batch Batch, begun bool) bool {
	start := len(l.output)
	// sendNow is for a connection that is about to leave the loop.
	sendNow := func() error {
		replies := l.output[start:]
		l.output = l.output[:start]
		return c.socket.send(replies)
	}
	for n := 0; n < requestsPerTurn && c.unparsed && !c.lastReply; n++ {
		x := l.exchange
		err := l.parse(c, x)
		if x.expectsContinue && !c.request.continued {
			c.request.continued = true
			l.output = append(l.output, continueReply...)
		}
		switch {
		case err == errIncomplete:
			c.unparsed = false
			if rest := c.request.addPiece(c.input.Len(), l.now); rest > 0 && len(l.output) == start {
				l.rest(c, rest)
				return true
			}
		case err != nil:
			l.reject(c, x, err)
		case !batch.TryServe(&x.Request, &x.reply):
			// Earlier replies go first. If they do not fit, the request is tried again later.
			if sendNow() != nil || len(c.socket.pending) > 0 {
				l.send(c, nil)
				return true
			}
			if !begun {
				l.suspend(c)
				return false
			}
			l.serveElsewhere(c, l.takeExchange())
			return true
		case x.reply.Delay > 0:
			if sendNow() != nil {
				c.socket.shutdown()
			}
			l.delayReply(c, l.takeExchange())
			return true
		default:
			l.finish(c, x)
		}
	}
	l.unsent = append(l.unsent, unsent{c, len(l.output)})
	if len(l.output) > maxOutput {
		l.flush()
	}
	return true
}

// maxOutput is how many bytes of replies may wait for the end of their batch.
const maxOutput = 32 << 10

// An unsent is a connection whose replies end at that place in the loop's output.
type unsent struct {
	conn *conn
	end  int
}

// flush sends the replies that answer has made. Making a whole batch's first and
// then sending them keeps the daemon's code, and then the kernel's, in the CPU's caches.
func (l *loop) flush() {
	start := 0
	for _, u := range l.unsent {
		l.send(u.conn, l.output[start:u.end])
		start = u.end
	}
	clear(l.unsent)
	l.unsent, l.output = l.unsent[:0], l.output[:0]
}

// parse reads the first request of c's input into x, and consumes nothing. Its
// error is io.EOF if the input has ended and there is nothing to answer.
func (l *loop) parse(c *conn, x *exchange) (err error) {
	x.reset(c)
	input := c.input.Bytes()
	if c.acceptor.Role == Saslauthd {
		x.size, x.closing = len(input), true
		if x.Saslauthd, err = saslauthd.ParseRequest(input); errors.Is(err, io.ErrUnexpectedEOF) && !c.ended {
			return errIncomplete
		}
		return err
	}
	switch err = x.parse(input, l.server.ReadsBody); {
	case err != errIncomplete || !c.ended:
		return err
	case len(skipEmptyLines(input)) == 0:
		return io.EOF
	}
	return errMalformed
}

// takeExchange gives the loop's exchange to the caller, and the loop another.
func (l *loop) takeExchange() *exchange {
	x := l.exchange
	l.exchange = new(exchange)
	return x
}

// finish consumes a request and adds its reply to the output.
func (l *loop) finish(c *conn, x *exchange) {
	c.input.Next(x.size)
	c.unparsed, c.request, c.answered = c.input.Len() > 0, progress{}, true
	c.lastReply = x.closing || l.draining
	c.linger = c.lastReply && (x.unread || c.unparsed)
	c.slot.markIdle(l.now)
	if c.acceptor.Role == Saslauthd {
		l.output = append(l.output, x.reply.Body...)
	} else {
		l.output = x.appendReply(l.output, l.date.at(l.now), c.lastReply)
	}
}

// reject ends a connection whose request cannot be read.
func (l *loop) reject(c *conn, x *exchange, err error) {
	if bad, ok := errors.AsType[*badRequest](err); ok {
		l.server.Handler.Reject(&x.Request, &x.reply, bad.status, bad.cause)
		x.size, x.closing, x.unread = 0, true, true
		l.finish(c, x)
		return
	}
	if c.acceptor.Role == Saslauthd {
		l.server.Handler.Dropped(c.peer(), "saslauthd: "+err.Error())
	}
	c.lastReply = true
}

// What follows are the ways in which a connection leaves its loop and comes back.
// It is not read meanwhile, so its input stays as it was.

// suspend stops reading c. It has no deadline and cannot be evicted, since the
// daemon is keeping the client waiting and not the other way round.
func (l *loop) suspend(c *conn) {
	c.slot.markBusy()
	l.enter(c, waiting, readable, 0)
}

// resume has c's loop run next. If the loop has stopped, c is closed instead.
func (l *loop) resume(c *conn, next func()) {
	if !l.post(func() {
		if l.stopped {
			l.close(c)
		} else {
			next()
		}
	}) {
		c.close()
	}
}

// waitForStore begins one batch for all of conns, off the loop, and then answers them.
func (l *loop) waitForStore(conns []*conn) {
	conns = slices.Clone(conns)
	go func() {
		batch := l.server.Handler.NewBatch()
		batch.Begin(context.Background())
		for _, c := range conns {
			l.resume(c, func() {
				l.answer(c, batch, true)
				l.flush()
			})
		}
	}()
}

// serveElsewhere answers a request on a goroutine of its own.
func (l *loop) serveElsewhere(c *conn, x *exchange) {
	ctx, cancel := context.WithCancel(context.Background())
	c.cancel = cancel
	l.suspend(c)
	go func() {
		defer cancel()
		x.reply.reset()
		l.server.Handler.Serve(ctx, &x.Request, &x.reply)
		if ctx.Err() != nil {
			l.resume(c, func() { l.close(c) })
			return
		}
		time.Sleep(x.reply.Delay)
		l.resume(c, func() { l.sendLateReply(c, x) })
	}()
}

func (l *loop) delayReply(c *conn, x *exchange) {
	l.suspend(c)
	time.AfterFunc(x.reply.Delay, func() { l.resume(c, func() { l.sendLateReply(c, x) }) })
}

func (l *loop) sendLateReply(c *conn, x *exchange) {
	l.finish(c, x)
	reply := l.output
	l.output = l.output[:0]
	if c.probed {
		reply = reply[len(probe):]
	}
	c.cancel, c.probed = nil, false
	l.send(c, reply)
}

// probe is the first byte of every HTTP reply.
const probe = "H"

// watchForHangUp tells the handler if the client of a waiting connection has left.
//
// A client that has only shut down its sending side still wants its reply. On a
// unix socket the kernel tells the two apart. TCP does not, until something is
// sent: so the reply's first byte goes early, and a client that has left answers
// it with a reset.
func (l *loop) watchForHangUp(c *conn, events uint32) {
	switch {
	case events&hungUp != 0:
		if c.cancel != nil {
			c.cancel()
		}
		l.watch(c, notWatched)
	case events&halfClosed != 0:
		if c.cancel != nil && c.acceptor.tcp && !c.probed {
			c.probed = true
			_ = c.socket.send([]byte(probe)) // a failure is reported as a hang-up
		}
		l.watch(c, hungUp)
	default: // the next request of a pipeline
		l.watch(c, halfClosed)
	}
}
