package transport

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// A wire is the net.Conn that crypto/tls sees. A handshake cannot be resumed, so
// it runs on a goroutine and the wire waits. Afterwards the wire never does: a
// read with nothing to return fails with EAGAIN, which crypto/tls lets its caller
// retry, and a write is kept as pending.
type wire struct {
	socket *socket
	// await is set during the handshake, and blocks until the socket has one of events.
	await func(events uint32)
	ready chan struct{}
	// mayRead allows one system call, so that a fast client cannot hold the loop.
	mayRead bool
}

func (w *wire) Read(p []byte) (int, error) {
	for w.await != nil {
		if n, err := w.socket.read(p); n > 0 || err != nil {
			return n, err
		}
		w.await(readable)
	}
	if w.mayRead {
		w.mayRead = false
		if n, err := w.socket.read(p); n > 0 || err != nil {
			return n, err
		}
	}
	return 0, unix.EAGAIN
}

func (w *wire) Write(p []byte) (int, error) {
	err := w.socket.write(p)
	for err == nil && w.await != nil && len(w.socket.pending) > 0 {
		w.await(writable)
		err = w.socket.write(nil)
	}
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

// The loop keeps the deadlines and closes the socket.
func (*wire) Close() error                     { return nil }
func (*wire) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (*wire) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (*wire) SetDeadline(time.Time) error      { return nil }
func (*wire) SetReadDeadline(time.Time) error  { return nil }
func (*wire) SetWriteDeadline(time.Time) error { return nil }

// handshake sets up TLS on a goroutine, and then begins to serve c.
func (l *loop) handshake(c *conn, config *tls.Config) {
	w := &wire{socket: &c.socket, ready: make(chan struct{}, 1)}
	w.await = func(events uint32) {
		if l.post(func() {
			if l.stopped {
				l.wakeHandshake(c)
			} else {
				l.watch(c, events)
			}
		}) {
			<-w.ready
		}
	}
	c.socket.wire, c.socket.tls = w, tls.Server(w, config)
	l.enter(c, handshaking, notWatched, c.request.deadline)
	go func() {
		err := c.socket.tls.Handshake()
		w.await = nil
		l.resume(c, func() {
			if err == nil {
				l.begin(c)
				return
			}
			if !errors.Is(err, io.EOF) && !c.refused { // err may quote the client
				l.server.Handler.Dropped(c.peer(), "the TLS handshake failed")
			}
			l.close(c)
		})
	}()
}

func (l *loop) wakeHandshake(c *conn) {
	if !l.stopped {
		l.watch(c, notWatched)
	}
	select {
	case c.socket.wire.ready <- struct{}{}:
	default:
	}
}

// receiveTLS takes all that crypto/tls can decrypt, since epoll cannot see what it holds.
func (s *socket) receiveTLS(input *bytes.Buffer, scratch []byte) error {
	s.wire.mayRead = true
	for {
		n, err := s.tls.Read(scratch)
		input.Write(scratch[:n])
		switch {
		case len(s.pending) > maxOutput: // answers to key updates that the client does not read
			return unix.ENOBUFS
		case errors.Is(err, unix.EAGAIN):
			return nil
		case err != nil:
			return err
		}
	}
}

// endTLS sends the closing alert, once, if there is room for it.
func (s *socket) endTLS() {
	if s.tls != nil {
		_ = s.tls.CloseWrite()
	}
}
