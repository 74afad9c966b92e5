package transport

import (
	"errors"
	"io"

	"github.com/tokend/tokend/api/internal/saslauthd"
)

// maxOutput is how much of a pipeline is answered before the replies are sent.
const maxOutput = 32 << 10

// answer replies to the requests in c's input, in order, until one is incomplete
// or must wait. If that wait is for a batch that has not begun, answer leaves c
// waiting and reports false.
func (l *loop) answer(c *conn, batch Batch, begun bool) bool {
	l.output = l.output[:0]
	for c.unparsed && !c.lastReply && len(l.output) < maxOutput {
		if l.exchange.large() {
			l.exchange = new(exchange)
		}
		x := l.exchange
		err := l.parse(c, x)
		if x.expectsContinue && !c.request.continued {
			c.request.continued = true
			l.output = append(l.output, continueReply...)
		}
		switch {
		case errors.Is(err, errIncomplete):
			c.unparsed = false
			if rest := c.request.addPiece(c.input.Len(), l.now); rest > 0 && len(l.output) == 0 {
				l.rest(c, rest)
				return true
			}
		case err != nil:
			l.reject(c, x, err)
		case !batch.TryServe(&x.Request, &x.reply):
			// Earlier replies go first. If they do not fit, the request is tried again later.
			if c.socket.send(l.output) != nil || len(c.socket.pending) > 0 {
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
			if c.socket.send(l.output) != nil {
				c.socket.shutdown()
			}
			l.delayReply(c, l.takeExchange())
			return true
		default:
			l.finish(c, x)
		}
	}
	l.send(c, l.output)
	return true
}

// parse reads the first request of c's input into x, and consumes nothing.
func (l *loop) parse(c *conn, x *exchange) (err error) {
	x.reset(c)
	if !c.acceptor.Saslauthd {
		return l.parser.parse(x, c.input.Bytes(), c.ended)
	}
	x.size, x.closing = c.input.Len(), true
	x.Saslauthd, err = saslauthd.ParseRequest(c.input.Bytes())
	if errors.Is(err, io.ErrUnexpectedEOF) && !c.ended {
		return errIncomplete
	}
	return err
}

// finish consumes a request and adds its reply to the output.
func (l *loop) finish(c *conn, x *exchange) {
	c.input.Next(x.size)
	c.unparsed, c.request, c.answered = c.input.Len() > 0, progress{}, true
	c.lastReply = x.closing || l.draining
	c.linger = c.lastReply && (x.unread || c.unparsed)
	c.slot.markIdle(l.now)
	if c.acceptor.Saslauthd {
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
	if c.acceptor.Saslauthd {
		l.server.Handler.Dropped(c.peer(), "saslauthd: "+err.Error())
	}
	c.lastReply = true
}
