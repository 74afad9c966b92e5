package admin

import (
	"context"
	"net"
	"net/http"

	"github.com/tokend/tokend/api/internal/transport"
)

// A connection is what a request arrived on.
type connection struct {
	net.Conn
	listener *transport.LimitListener
	// work is the context of its requests, and ends only with the server. A
	// revocation must go on when its client hangs up, and net/http cannot tell
	// that client from one that has only closed its sending side.
	work context.Context
}

type connectionKey struct{}

func connectionOf(r *http.Request) connection { return r.Context().Value(connectionKey{}).(connection) }

func (c connection) peer() transport.Peer { return transport.PeerOf(c.Conn) }

// markBusy exempts the connection from eviction until done is called. That must
// not cover any time in which the server waits for the client.
func (c connection) markBusy() (done func()) {
	c.listener.ConnState(c.Conn, http.StateActive)
	return func() { c.listener.ConnState(c.Conn, http.StateIdle) }
}
