package transport

import (
	"context"
	"slices"
	"time"
)

// This file holds the ways in which a connection leaves its loop and comes back.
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
			l.resume(c, func() { l.answer(c, batch, true) })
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
	l.output = l.output[:0]
	l.finish(c, x)
	x.recycle()
	reply := l.output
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
