package transport

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tokend/tokend/api/internal/saslauthd"
)

const (
	// maxAccepts bounds the new connections that one listener adds to a batch.
	maxAccepts = 16
	// shortagePause is how long a listener is paused when descriptors or memory run out.
	shortagePause = 50 * time.Millisecond
)

// An acceptor is a listener as a loop sees it.
type acceptor struct {
	Listener
	server *Server
	fd     int // -1 once it is closed
	tcp    bool
	limit  *limit
	next   int // the loop that gets the next connection
}

// listen is called before the loop runs.
func (l *loop) listen(listener Listener) {
	a := &acceptor{Listener: listener, server: l.server, fd: -1}
	a.limit = newLimit(listener.MaxConnections, l.server.Handler.Dropped)
	l.acceptors = append(l.acceptors, a)
	l.server.open.Add(1)
	var err error
	switch listener.Listener.(type) {
	case *net.TCPListener, *net.UnixListener, *ownSocket:
		_, a.tcp = listener.Listener.(*net.TCPListener)
		if a.fd, err = duplicate(listener.Listener.(syscall.Conn)); err == nil {
			leaveGoPoller(listener.Listener)
			err = l.poller.watch(a.fd, notWatched, readable)
		}
	default:
		err = errors.New("it is neither a TCP nor a unix socket")
	}
	if err != nil {
		l.server.fail(fmt.Errorf("cannot serve %s: %w", listener.Addr(), err))
	}
}

// duplicate returns a descriptor of the loop's own, which no Close elsewhere can take away.
func duplicate(c syscall.Conn) (int, error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return -1, err
	}
	own := -1
	controlErr := raw.Control(func(fd uintptr) { own, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	return own, cmp.Or(controlErr, err)
}

// leaveGoPoller closes Go's descriptor of a listener, or each new connection would
// also wake a thread of Go's poller for nothing. It spares a unix listener that
// this process made with package net, whose Close would remove the socket's file.
func leaveGoPoller(listener net.Listener) {
	switch listener := listener.(type) {
	case *net.TCPListener:
		listener.Close()
	case *ownSocket:
		listener.UnixListener.Close()
	case *net.UnixListener:
		// The peer of a listening socket is the process that made it, such as systemd.
		if raw, err := listener.SyscallConn(); err == nil {
			maker := os.Getpid()
			_ = raw.Control(func(fd uintptr) {
				if _, pid, ok := credentialsOf(int(fd)); ok {
					maker = int(pid)
				}
			})
			if maker != os.Getpid() {
				listener.Close()
			}
		}
	}
}

func (l *loop) acceptorOf(fd int) *acceptor {
	for _, a := range l.acceptors {
		if a.fd == fd {
			return a
		}
	}
	return nil
}

func (l *loop) closeListeners() {
	for _, a := range l.acceptors {
		if a.fd >= 0 {
			_ = l.poller.watch(a.fd, readable, notWatched) // fails if it is paused
			unix.Close(a.fd)
			a.fd = -1
		}
		a.Close()
		l.server.open.Done()
	}
	l.acceptors = nil
}

func (l *loop) accept(a *acceptor) {
	for range maxAccepts {
		const flags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC
		fd, _, errno := unix.RawSyscall6(unix.SYS_ACCEPT4, uintptr(a.fd), 0, 0, flags, 0, 0)
		switch {
		case errno == 0:
			l.admit(a, socket{fd: int(fd)})
		case errno == unix.EAGAIN:
			return
		case errno == unix.EMFILE, errno == unix.ENFILE, errno == unix.ENOBUFS, errno == unix.ENOMEM:
			l.pauseListener(a, errno)
			return
		case errno == unix.EBADF, errno == unix.EINVAL, errno == unix.ENOTSOCK, errno == unix.EPERM:
			_ = l.poller.watch(a.fd, readable, notWatched)
			l.server.fail(fmt.Errorf("cannot accept connections on %s: %w", a.Addr(), errno))
			return
		} // any other error is that of one new connection
	}
}

// pauseListener outlasts a shortage, which would otherwise spin the loop or end the daemon.
func (l *loop) pauseListener(a *acceptor, shortage error) {
	l.server.Handler.Dropped(Peer{}, "cannot accept a connection: "+shortage.Error())
	_ = l.poller.watch(a.fd, readable, notWatched) // if it stays in the set, the loop only spins
	time.AfterFunc(shortagePause, func() {
		l.post(func() {
			if a.fd < 0 {
				return
			}
			if err := l.poller.watch(a.fd, notWatched, readable); err != nil && !errors.Is(err, unix.EEXIST) {
				l.pauseListener(a, err)
			}
		})
	})
}

// admit gives a new connection a slot and a loop.
func (l *loop) admit(a *acceptor, s socket) {
	c := &conn{socket: s, acceptor: a}
	c.slot.owner = c
	admitted, mayLinger := a.limit.admit(&c.slot, l.now)
	if c.refused = !admitted; c.refused && !mayLinger {
		if a.TLS == nil {
			_ = c.socket.send(a.fullReply()) // it fits the socket's buffer
		}
		unix.Close(s.fd)
		return
	}
	if a.tcp {
		_ = unix.SetsockoptInt(s.fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1) // only speed depends on it
	}
	l.server.open.Add(1)
	// saslauthd's connections carry one request, which is not worth waking another loop for.
	a.next = (a.next + 1) % len(l.server.loops)
	if other := l.server.loops[a.next]; other == l || a.Role == Saslauthd {
		l.adopt(c)
	} else {
		other.resume(c, func() { other.adopt(c) })
	}
}

func (l *loop) adopt(c *conn) {
	l.conns[c.socket.fd] = c
	if c.request.deadline = l.now + IOTimeout; c.refused {
		c.request.deadline = l.now + lingerTime
	}
	if c.acceptor.TLS != nil {
		l.handshake(c, c.acceptor.TLS)
	} else {
		l.begin(c)
	}
}

// begin reads c in the next batch. The request has often arrived already, and a
// connection that closes after one reply then never enters the epoll set.
func (l *loop) begin(c *conn) {
	if c.refused {
		c.lastReply, c.linger = true, true
		l.send(c, c.acceptor.fullReply())
		return
	}
	c.state = reading
	l.enqueue(c)
}

func (a *acceptor) fullReply() []byte {
	if a.Role == Saslauthd {
		return saslauthd.AppendTryLater(nil)
	}
	return fullReply
}
