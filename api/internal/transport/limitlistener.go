package transport

import (
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"sync"
	"time"
)

// A LimitListener gives a net/http server the daemon's connection limit, with
// its eviction and its 503. Set the server's ConnState to its method of that name.
type LimitListener struct {
	net.Listener
	tls   *tls.Config
	limit *limit
}

// NewLimitListener allows size connections. With a config, they use TLS. dropped
// is told of each that is evicted or refused, and must not wait.
func NewLimitListener(l net.Listener, size int, config *tls.Config, dropped func(from Peer, cause string)) *LimitListener {
	return &LimitListener{Listener: l, tls: config, limit: newLimit(size, dropped)}
}

// Accept returns the next connection that is within the limit.
func (l *LimitListener) Accept() (net.Conn, error) {
	for {
		socket, err := l.Listener.Accept()
		if err != nil {
			return nil, err // net/http retries after a shortage
		}
		c := &limitedConn{Conn: socket, limit: l.limit}
		c.slot.owner = c
		var outer net.Conn = c
		if l.tls != nil {
			outer = tls.Server(c, l.tls)
		}
		admitted, mayLinger := l.limit.admit(&c.slot, uptime())
		switch c.refused = !admitted; {
		case admitted:
			return outer, nil
		case mayLinger:
			go refuse(outer)
		default:
			if l.tls == nil {
				_, _ = socket.Write(fullReply) // it fits the socket's buffer
			}
			socket.Close()
		}
	}
}

// refuse ignores errors, which mean that the client has left or is out of time.
func refuse(c net.Conn) {
	defer c.Close()
	_ = c.SetDeadline(time.Now().Add(lingerTime))
	_, _ = c.Write(fullReply)
	_ = closeWrite(c)
	_, _ = io.Copy(io.Discard, c)
}

// ConnState exempts a connection from eviction while its request is handled.
func (l *LimitListener) ConnState(c net.Conn, state http.ConnState) {
	limited, ok := withoutTLS(c).(*limitedConn)
	switch {
	case ok && state == http.StateActive:
		limited.slot.markBusy()
	case ok && state == http.StateIdle:
		limited.slot.markIdle(uptime())
	}
}

func withoutTLS(c net.Conn) net.Conn {
	if secure, ok := c.(*tls.Conn); ok {
		return secure.NetConn()
	}
	return c
}

type limitedConn struct {
	net.Conn
	limit   *limit
	slot    slot
	refused bool
	release sync.Once
}

func (c *limitedConn) peer() Peer { return PeerOf(c.Conn) }

func (c *limitedConn) evict() { c.Conn.Close() }

func (c *limitedConn) Close() error {
	c.release.Do(func() { c.limit.release(&c.slot, c.refused) })
	return c.Conn.Close()
}

// CloseWrite lets net/http end a reply cleanly while the client is still sending.
func (c *limitedConn) CloseWrite() error { return closeWrite(c.Conn) }

func closeWrite(c net.Conn) error {
	if half, ok := c.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return nil
}
