package transport

import (
	"encoding/binary"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// What a loop asks to be told about a descriptor. Hang-ups and errors are
// reported with each of them.
const (
	notWatched = 0
	readable   = unix.EPOLLIN | unix.EPOLLRDHUP
	writable   = unix.EPOLLOUT
	halfClosed = unix.EPOLLRDHUP
	hungUp     = unix.EPOLLHUP | unix.EPOLLERR
)

// maxEvents bounds the connections in a batch.
const maxEvents = 256

// A poller is a level-triggered epoll set, with a queue through which other
// goroutines hand work to the one that waits on it.
type poller struct {
	epoll, wakeup int
	events        [maxEvents]unix.EpollEvent

	mu     sync.Mutex
	posted []func()
	closed bool
}

func newPoller() (*poller, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	wakeup, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		unix.Close(epoll)
		return nil, os.NewSyscallError("eventfd", err)
	}
	p := &poller{epoll: epoll, wakeup: wakeup}
	// Edge-triggered, so that the counter need never be read.
	if err := p.watch(wakeup, notWatched, unix.EPOLLIN|unix.EPOLLET); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

// watch changes the events that are reported for fd.
func (p *poller) watch(fd int, from, to uint32) error {
	operation := unix.EPOLL_CTL_MOD
	switch {
	case from == to:
		return nil
	case from == notWatched:
		operation = unix.EPOLL_CTL_ADD
	case to == notWatched:
		operation = unix.EPOLL_CTL_DEL
	}
	event := unix.EpollEvent{Events: to, Fd: int32(fd)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.epoll, operation, fd, &event))
}

// wait returns the events that are ready within timeout, which may be none.
func (p *poller) wait(timeout time.Duration) []unix.EpollEvent {
	n, err := unix.EpollWait(p.epoll, p.events[:], int((timeout+time.Millisecond-1)/time.Millisecond))
	if err != nil { // a signal; the other errors need a bad argument
		return nil
	}
	return p.events[:n]
}

// post queues work for take, and ends a wait. It reports false once the poller is closed.
func (p *poller) post(work func()) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return false
	}
	if p.posted = append(p.posted, work); len(p.posted) == 1 {
		var one [8]byte
		binary.NativeEndian.PutUint64(one[:], 1)
		_, _ = unix.Write(p.wakeup, one[:]) // fails only after 2^64 writes
	}
	return true
}

func (p *poller) take() []func() {
	p.mu.Lock()
	defer p.mu.Unlock()
	posted := p.posted
	p.posted = nil
	return posted
}

// close returns the work that was posted and never taken.
func (p *poller) close() []func() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	unix.Close(p.epoll)
	unix.Close(p.wakeup)
	return p.posted
}
