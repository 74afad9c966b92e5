package api

import (
	"crypto/tls"
	"errors"
	"net"
	"sync"
	"syscall"
	"time"
)

const (
	// stalledAfter is how long a connection may keep the daemon waiting before a
	// newcomer, finding no place free, is given its place.
	stalledAfter = time.Second
	// maxTurningAway bounds the refused connections that are still open.
	maxTurningAway = 64
	// spareDescriptors are kept from clients, so that the store can always be read.
	spareDescriptors = 64
)

// A gate is a listener with a fixed number of places.
//
// Timeouts alone would not do: whoever reopens connections as they time out, or
// keeps them just alive, could hold every place for ever. So when all are held,
// the connection that has kept the daemon waiting longest gives way. A newcomer
// is turned away only if all were opened or answered within stalledAfter, or are
// being answered now.
type gate struct {
	net.Listener
	places   int
	tls      *tls.Config // nil for none
	full     []byte      // the reply to those who are turned away
	refusals *refusalLog

	turningAway chan struct{}

	mu   sync.Mutex
	held map[*conn]struct{}
}

// placesFor shares the process's descriptors among its listeners.
func placesFor(listeners int, descriptors uint64) int {
	share := (max(descriptors, spareDescriptors) - spareDescriptors) / uint64(listeners)
	return int(min(max(share, maxTurningAway+1)-maxTurningAway, maxConnections))
}

// Accept returns a *conn. It outlasts a shortage of descriptors or memory, which
// would otherwise end the daemon.
func (g *gate) Accept() (net.Conn, error) {
	for {
		socket, err := g.Listener.Accept()
		switch errno, _ := errors.AsType[syscall.Errno](err); {
		case errno == syscall.EMFILE, errno == syscall.ENFILE, errno == syscall.ENOBUFS, errno == syscall.ENOMEM:
			g.refusals.dropped(peer{}, "cannot accept a connection: "+errno.Error())
			time.Sleep(50 * time.Millisecond)
			continue
		case err != nil:
			return nil, err
		}
		c := newConn(socket, g)
		admitted, displaced := g.admit(c)
		if displaced != nil {
			g.refusals.dropped(peer{socket: displaced.socket}, "idle or slow, and its place was needed")
			displaced.socket.Close()
		}
		if admitted {
			return c, nil
		}
		g.refusals.dropped(peer{socket: socket}, "too many connections")
		g.turnAway(c)
	}
}

func (g *gate) admit(c *conn) (admitted bool, displaced *conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.held) >= g.places {
		earliest := uptime() - stalledAfter
		for other := range g.held {
			if since := time.Duration(other.waitingSince.Load()); since <= earliest {
				displaced, earliest = other, since
			}
		}
		if displaced == nil {
			return false, nil
		}
		delete(g.held, displaced)
	}
	g.held[c] = struct{}{}
	return true, displaced
}

func (g *gate) release(c *conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.held, c)
}

// turnAway never waits for the client. Errors mean that the client has left.
func (g *gate) turnAway(c *conn) {
	select {
	case g.turningAway <- struct{}{}:
		go func() {
			_ = c.SetReadDeadline(time.Now().Add(lingerTime)) // for the TLS handshake
			_, _ = c.Write(g.full)
			c.unread.Store(true)
			c.Close()
			<-g.turningAway
		}()
	default:
		if g.tls == nil {
			_, _ = c.Write(g.full) // it fits the socket's buffer
		}
		c.socket.Close()
	}
}
