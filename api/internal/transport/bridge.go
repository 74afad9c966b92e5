package transport

import (
	"errors"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// bridge serves a listener that is no plain socket, as a Go program may pass.
// Each connection is copied to and from a socket pair, whose other end a loop has.
func (l *loop) bridge(a *acceptor) {
	for {
		client, err := a.Accept()
		if err == nil {
			err = l.bridgeConn(a, client)
		}
		switch {
		case isShortage(err):
			l.server.Handler.Dropped(Peer{}, "cannot accept a connection: "+err.Error())
			time.Sleep(shortagePause)
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			l.post(func() {
				if l.acceptors != nil { // else the error comes from closing it
					l.server.fail(err)
				}
			})
			return
		}
	}
}

func (l *loop) bridgeConn(a *acceptor, client net.Conn) error {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		client.Close()
		return err
	}
	near, far := os.NewFile(uintptr(pair[0]), "bridge"), pair[1]
	discard := func() {
		client.Close()
		near.Close()
		unix.Close(far)
	}
	if !l.post(func() {
		if l.acceptors == nil {
			discard()
			return
		}
		l.server.open.Go(func() { relay(client, near) })
		l.admit(a, socket{fd: far, bridged: client})
	}) {
		discard()
	}
	return nil
}

// relay copies both ways until the loop has sent its last byte and the client
// has had lingerTime to finish. Errors mean that one side has left.
func relay(client net.Conn, near *os.File) {
	defer client.Close()
	defer near.Close()
	received := make(chan struct{})
	go func() {
		defer close(received)
		_, _ = io.Copy(near, client)
		if raw, err := near.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_WR) })
		}
	}()
	_, _ = io.Copy(timedWriter{client}, near)
	_ = closeWrite(client)
	select {
	case <-received:
	case <-time.After(lingerTime):
	}
}

// A timedWriter gives each write IOTimeout.
type timedWriter struct{ conn net.Conn }

func (w timedWriter) Write(p []byte) (int, error) {
	if err := w.conn.SetWriteDeadline(time.Now().Add(IOTimeout)); err != nil {
		return 0, err
	}
	return w.conn.Write(p)
}
