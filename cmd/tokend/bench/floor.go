package main

import (
	"os"
	"os/exec"

	"golang.org/x/sys/unix"
)

func (b *bench) startFloor() (socket string, err error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	return b.startPeer(b.dir+"/floor.sock", exec.Command(self, "-floor", b.dir+"/floor.sock"))
}

// serveFloor answers whatever it reads with 200, from one epoll loop: the least
// that any server must do on a socket.
func serveFloor(socket string) error {
	poll, err := unix.EpollCreate1(0)
	if err != nil {
		return err
	}
	watch := func(fd int) error {
		return unix.EpollCtl(poll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)})
	}
	listener, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err == nil {
		err = unix.Bind(listener, &unix.SockaddrUnix{Name: socket})
	}
	if err == nil {
		err = unix.Listen(listener, unix.SOMAXCONN)
	}
	if err == nil {
		err = watch(listener)
	}
	events := make([]unix.EpollEvent, 256)
	request, reply := make([]byte, 4096), []byte("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
	for err == nil {
		n, _ := unix.EpollWait(poll, events, -1) // fails only for a signal
		for _, event := range events[:max(n, 0)] {
			fd := int(event.Fd)
			if fd == listener {
				if fd, _, err = unix.Accept(listener); err == nil {
					err = watch(fd)
				}
			} else if n, _ := transfer(unix.SYS_RECVFROM, fd, request); n > 0 {
				_, _ = transfer(unix.SYS_SENDTO, fd, reply) // the next read fails too
			} else {
				unix.Close(fd)
			}
		}
	}
	return err
}
