package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// drainPatience bounds the wait for the replies that are due when a load ends.
const drainPatience = 30 * time.Second

// A load keeps one request in flight on each of its connections. It runs on one
// thread, over epoll, to leave as much of the machine as it can to the server.
type load struct {
	socket      string
	connections int
	// request appends the next request of a connection to buf.
	request func(buf []byte, connection int) []byte
	// check reports whether a reply is whole, and fails if it is a wrong one.
	check func(reply []byte) (whole bool, err error)
	// redial is for protocols that have one request a connection.
	redial bool
	// tls, if set, is for a socket that is a TCP address. See runTLS.
	tls *tls.Config
	// observe, if set, is told how long each reply took.
	observe func(time.Duration)
}

// A caller is one of a load's connections.
type caller struct {
	fd    int // -1 when closed
	reply []byte
	sent  time.Time
}

// rate runs the load for span, and returns the replies a second.
func (l load) rate(ctx context.Context, span time.Duration) (float64, error) {
	round, cancel := context.WithTimeout(ctx, span)
	defer cancel()
	began := time.Now()
	replies, err := l.run(round)
	return float64(replies) / time.Since(began).Seconds(), errors.Join(err, ctx.Err())
}

// during runs the load for as long as work does, and at most for five minutes.
func (l load) during(ctx context.Context, work func() error) (replies int, err error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	ended := make(chan error)
	go func() {
		var err error
		replies, err = l.run(ctx)
		ended <- err
	}()
	err = errors.Join(work(), ctx.Err())
	cancel()
	err = errors.Join(err, <-ended)
	return replies, err
}

// run sends requests until ctx is done, and then waits for the replies that are due.
func (l load) run(ctx context.Context) (replies int, err error) {
	if l.tls != nil {
		return l.runTLS(ctx)
	}
	poll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return 0, err
	}
	defer unix.Close(poll)
	callers := make([]caller, l.connections)
	for i := range callers {
		callers[i] = caller{fd: -1, reply: make([]byte, 0, 4096)}
		defer callers[i].hangUp()
	}
	var request []byte
	send := func(i int) error {
		callers[i].sent = time.Now()
		if err := callers[i].dial(l.socket, poll, i); err != nil {
			return fmt.Errorf("connecting to %s: %w", l.socket, err)
		}
		request = l.request(request[:0], i)
		_, err := transfer(unix.SYS_SENDTO, callers[i].fd, request) // short enough to fit the socket's buffer whole
		return err
	}
	for i := range callers {
		if err := send(i); err != nil {
			return 0, err
		}
	}

	events := make([]unix.EpollEvent, l.connections)
	for due := l.connections; due > 0; {
		n, err := unix.EpollWait(poll, events, int(drainPatience.Milliseconds()))
		if n == 0 {
			return replies, fmt.Errorf("%s does not answer", l.socket)
		} else if err != nil && err != unix.EINTR {
			return replies, err
		}
		ending := ctx.Err() != nil
		for _, event := range events[:max(n, 0)] {
			c := &callers[event.Fd]
			if c.fd < 0 {
				continue // closed, but a child that is being started holds a copy for a moment
			}
			if whole, err := c.receive(l.check); err != nil {
				return replies, fmt.Errorf("%s: %w", l.socket, err)
			} else if !whole {
				continue
			}
			if replies++; l.observe != nil {
				l.observe(time.Since(c.sent))
			}
			if ending || l.redial {
				c.hangUp()
			}
			if ending {
				due--
			} else if err := send(int(event.Fd)); err != nil {
				return replies, err
			}
		}
	}
	return replies, nil
}

func (c *caller) dial(socket string, poll, index int) (err error) {
	if c.fd >= 0 {
		return nil
	}
	if c.fd, err = unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
		return err
	}
	if err := unix.Connect(c.fd, &unix.SockaddrUnix{Name: socket}); err != nil {
		return err
	}
	return unix.EpollCtl(poll, unix.EPOLL_CTL_ADD, c.fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(index)})
}

func (c *caller) receive(check func([]byte) (bool, error)) (whole bool, err error) {
	n, err := transfer(unix.SYS_RECVFROM, c.fd, c.reply[len(c.reply):cap(c.reply)])
	if err != nil {
		return false, err
	} else if n == 0 {
		return false, io.ErrUnexpectedEOF
	}
	c.reply = c.reply[:len(c.reply)+n]
	if whole, err = check(c.reply); whole {
		c.reply = c.reply[:0]
	}
	return whole, err
}

func (c *caller) hangUp() {
	if c.fd >= 0 {
		unix.Close(c.fd)
		c.fd = -1
	}
}

// transfer is send or recv, without waiting and so without telling Go's scheduler.
func transfer(call uintptr, fd int, p []byte) (int, error) {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
