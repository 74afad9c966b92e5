package api

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"math"
	"net"
	"sync/atomic"
	"time"
)

const (
	// lingerTime is how long a client may go on sending after its last reply.
	lingerTime = time.Second
	// maxRead is the most that one Read returns, and so how far a request can
	// get past maxHeaderLines.
	maxRead = 4 << 10
)

var errTooManyLines = errors.New("there are more than 1,024 header lines, or lines like them in the body")

var started = time.Now()

// uptime is a clock that fits an atomic and that nobody can set.
func uptime() time.Duration { return time.Since(started) }

// A conn is a client's connection, holding a place at a gate.
type conn struct {
	net.Conn          // socket, or TLS on top of it
	socket   net.Conn // closing it never waits
	gate     *gate

	// waitingSince is the uptime since which it has been the client's turn, to take
	// a reply or to finish a request. Sending part of one does not move it.
	waitingSince atomic.Int64
	// unread says that the client may be sending what will never be read.
	unread atomic.Bool

	// What follows belongs to the serving goroutine.
	allowance        int // bytes that may be read before forgetLargeRequests acts
	newlines, colons int // in the present request
}

func newConn(socket net.Conn, g *gate) *conn {
	c := &conn{Conn: socket, socket: socket, gate: g}
	if g.tls != nil {
		c.Conn = tls.Server(socket, g.tls)
		// The handshake writes from within Read. If this fails, so does that.
		_ = socket.SetWriteDeadline(time.Now().Add(ioTimeout))
	}
	c.awaitClient()
	return c
}

// answer keeps the connection's place safe until awaitClient.
func (c *conn) answer() { c.waitingSince.Store(math.MaxInt64) }

// awaitClient begins the wait for a request.
func (c *conn) awaitClient() {
	c.newlines, c.colons = 0, 0
	c.waitingSince.Store(int64(uptime()))
}

// Read bounds the header and trailer lines of a request, each of which has a
// colon. fasthttp offers no such limit and spends some 70 bytes on the shortest
// line, so 64 KiB of them would hold 1.5 MiB for as long as the client stalls.
func (c *conn) Read(p []byte) (int, error) {
	if min(c.newlines, c.colons) > 1+maxHeaderLines { // the request line too
		return 0, errTooManyLines
	}
	n, err := c.Conn.Read(p[:min(len(p), maxRead)])
	c.allowance -= n
	c.newlines += bytes.Count(p[:n], []byte("\n"))
	c.colons += bytes.Count(p[:n], []byte(":"))
	return n, err
}

// Write sets its own deadline. fasthttp sets one only after a handler, so its
// error replies and "100 Continue" would meet that of an earlier reply.
func (c *conn) Write(p []byte) (int, error) {
	if err := c.SetWriteDeadline(time.Now().Add(ioTimeout)); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}

// Close lets a client that is still sending finish first, within lingerTime.
// Most would report the broken pipe, and never read the reply that explains it.
func (c *conn) Close() error {
	defer c.gate.release(c)
	if c.unread.Swap(false) {
		// Errors mean that the client has left or is out of time.
		for _, layer := range []net.Conn{c.Conn, c.socket} {
			if half, ok := layer.(interface{ CloseWrite() error }); ok {
				_ = half.CloseWrite()
			}
		}
		if c.SetReadDeadline(time.Now().Add(lingerTime)) == nil {
			_, _ = io.Copy(io.Discard, c.socket)
		}
	}
	return c.Conn.Close()
}
