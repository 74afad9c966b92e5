package transport

import (
	"bytes"
	"crypto/tls"
	"io"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A socket is a descriptor in non-blocking mode, with or without TLS.
type socket struct {
	fd      int
	pending []byte // output that the kernel had no room for

	tls *tls.Conn // nil for none
	raw *rawConn  // beneath tls
}

// receive appends what has arrived, which may be nothing, to input.
func (s *socket) receive(input *bytes.Buffer, scratch []byte) error {
	if s.tls != nil {
		return s.receiveTLS(input, scratch)
	}
	n, err := s.read(scratch)
	input.Write(scratch[:n])
	return err
}

// discard throws away what has arrived. Its error is io.EOF at the end.
func (s *socket) discard(scratch []byte) error {
	_, err := s.read(scratch)
	return err
}

// send writes what is pending and then p, and keeps what does not fit.
func (s *socket) send(p []byte) error {
	if s.tls != nil && len(p) > 0 {
		_, err := s.tls.Write(p)
		return err
	}
	return s.write(p)
}

// read returns 0 and no error if nothing has arrived.
func (s *socket) read(p []byte) (int, error) {
	switch n, errno := transfer(unix.SYS_RECVFROM, s.fd, p, 0); {
	case errno == unix.EAGAIN:
		return 0, nil
	case errno != 0:
		return 0, errno
	case n == 0:
		return 0, io.EOF
	default:
		return n, nil
	}
}

func (s *socket) write(p []byte) error {
	if len(s.pending) > 0 {
		p = append(s.pending, p...)
	}
	if len(p) == 0 {
		return nil
	}
	n, errno := transfer(unix.SYS_SENDTO, s.fd, p, unix.MSG_NOSIGNAL)
	if errno != 0 && errno != unix.EAGAIN {
		return errno
	}
	if s.pending = nil; n < len(p) {
		s.pending = bytes.Clone(p[n:])
	}
	return nil
}

// transfer is recv or send. Neither can block, so Go's scheduler need not be told.
func transfer(call uintptr, fd int, p []byte, flags uintptr) (int, unix.Errno) {
	data := unsafe.Pointer(unsafe.SliceData(p))
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(data), uintptr(len(p)), flags, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// closeWrite and shutdown ignore errors, which mean that the client has left.
func (s *socket) closeWrite() {
	s.endTLS()
	_ = unix.Shutdown(s.fd, unix.SHUT_WR)
}

// shutdown ends the connection and keeps its descriptor. Any goroutine may call it.
func (s *socket) shutdown() { _ = unix.Shutdown(s.fd, unix.SHUT_RDWR) }
