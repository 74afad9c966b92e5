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
	near := os.NewFile(uintptr(pair[0]), "bridge")
	go func() {
		_, _ = io.Copy(near, client)
		if raw, err := near.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_WR) })
		}
	}()
	go func() {
		_, _ = io.Copy(timedWriter{client}, near)
		near.Close()
		client.Close()
	}()
	if !l.post(func() {
		if l.acceptors == nil {
			unix.Close(pair[1])
		} else {
			l.admit(a, socket{fd: pair[1], bridged: client})
		}
	}) {
		unix.Close(pair[1])
	}
	return nil
}

// A timedWriter gives each write IOTimeout.
type timedWriter struct{ conn net.Conn }

func (w timedWriter) Write(p []byte) (int, error) {
	if err := w.conn.SetWriteDeadline(time.Now().Add(IOTimeout)); err != nil {
		return 0, err
	}
	return w.conn.Write(p)
}
