package transport

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A Certificate is a TLS key pair that can be replaced while it is in use. A nil
// one stands for no TLS.
type Certificate struct {
	certFile, keyFile string
	current           atomic.Pointer[tls.Certificate]
}

// Reload reads the files again. If that fails, the old pair stays in use.
func (c *Certificate) Reload() error {
	if c == nil {
		return nil
	}
	pair, err := tls.LoadX509KeyPair(c.certFile, c.keyFile)
	if err != nil {
		return fmt.Errorf("cannot load the TLS certificate %s with the key %s: %w", c.certFile, c.keyFile, err)
	}
	c.current.Store(&pair)
	return nil
}

// tlsConfig returns a configuration that always presents the latest pair.
func (c *Certificate) tlsConfig() *tls.Config {
	return &tls.Config{
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.current.Load(), nil },
		MinVersion:     tls.VersionTLS12,
	}
}

// A rawConn is the net.Conn that crypto/tls sees. A handshake cannot be resumed, so
// it runs on a goroutine and the rawConn waits. Afterwards the rawConn never does: a
// read with nothing to return fails with EAGAIN, which crypto/tls lets its caller
// retry, and a write is kept as pending.
type rawConn struct {
	socket *socket
	// await is set during the handshake, and blocks until the socket has one of events.
	await func(events uint32)
	ready chan struct{}
	// mayRead allows one system call, so that a fast client cannot hold the loop.
	mayRead bool
}

func (r *rawConn) Read(p []byte) (int, error) {
	for r.await != nil {
		if n, err := r.socket.read(p); n > 0 || err != nil {
			return n, err
		}
		r.await(readable)
	}
	if r.mayRead {
		r.mayRead = false
		if n, err := r.socket.read(p); n > 0 || err != nil {
			return n, err
		}
	}
	return 0, unix.EAGAIN
}

func (r *rawConn) Write(p []byte) (int, error) {
	err := r.socket.write(p)
	for err == nil && r.await != nil && len(r.socket.pending) > 0 {
		r.await(writable)
		err = r.socket.write(nil)
	}
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

// The loop keeps the deadlines and closes the socket.
func (*rawConn) Close() error                     { return nil }
func (*rawConn) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (*rawConn) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (*rawConn) SetDeadline(time.Time) error      { return nil }
func (*rawConn) SetReadDeadline(time.Time) error  { return nil }
func (*rawConn) SetWriteDeadline(time.Time) error { return nil }

// handshake sets up TLS on a goroutine, and then begins to serve c.
func (l *loop) handshake(c *conn, config *tls.Config) {
	r := &rawConn{socket: &c.socket, ready: make(chan struct{}, 1)}
	r.await = func(events uint32) {
		if l.post(func() {
			if l.stopped {
				l.wakeHandshake(c)
			} else {
				l.watch(c, events)
			}
		}) {
			<-r.ready
		}
	}
	c.socket.raw, c.socket.tls = r, tls.Server(r, config)
	l.enter(c, handshaking, notWatched, c.request.deadline)
	go func() {
		err := c.socket.tls.Handshake()
		r.await = nil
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
	case c.socket.raw.ready <- struct{}{}:
	default:
	}
}

// receiveTLS takes all that crypto/tls can decrypt, since epoll cannot see what it holds.
func (s *socket) receiveTLS(input *bytes.Buffer, scratch []byte) error {
	s.raw.mayRead = true
	for {
		n, err := s.tls.Read(scratch)
		input.Write(scratch[:n])
		switch {
		case len(s.pending) > 2*readSize: // answers to key updates that the client does not read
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
