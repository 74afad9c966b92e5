package transport

import (
	"log/slog"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

// A Peer is the other end of a connection, or nobody if it is zero. It is cheap to
// make, since the kernel is asked only by its methods. It is valid only during
// the call that it was passed to, or for as long as its request is.
type Peer struct {
	socket *socket
	conn   net.Conn
}

// PeerOf returns the peer of a connection, such as one from a [LimitListener].
func PeerOf(c net.Conn) Peer {
	if limited, ok := withoutTLS(c).(*limitedConn); ok {
		c = limited.Conn
	}
	return Peer{conn: c}
}

// Credentials returns the user and process at the other end of a unix socket.
func (p Peer) Credentials() (uid uint32, pid int32, ok bool) {
	if p.socket != nil {
		return credentialsOf(p.socket.fd)
	}
	if local, isUnix := p.conn.(*net.UnixConn); isUnix {
		if raw, err := local.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { uid, pid, ok = credentialsOf(int(fd)) }) // fails only if it is closed
		}
	}
	return uid, pid, ok
}

func credentialsOf(fd int) (uid uint32, pid int32, ok bool) {
	// The kernel answers for TCP too, with a user that does not exist.
	if domain, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN); err != nil || domain != unix.AF_UNIX {
		return 0, 0, false
	}
	caller, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, 0, false
	}
	return caller.Uid, caller.Pid, true
}

// Address returns the remote address of a TCP connection, and otherwise the zero value.
func (p Peer) Address() netip.AddrPort {
	if p.conn != nil {
		address, _ := netip.ParseAddrPort(p.conn.RemoteAddr().String())
		return address
	}
	if p.socket == nil {
		return netip.AddrPort{}
	}
	switch address, _ := unix.Getpeername(p.socket.fd); address := address.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(address.Addr), uint16(address.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(address.Addr).Unmap(), uint16(address.Port))
	}
	return netip.AddrPort{}
}

// Attrs describes the peer for the log.
func (p Peer) Attrs() []slog.Attr {
	if uid, pid, ok := p.Credentials(); ok {
		return []slog.Attr{slog.Uint64("uid", uint64(uid)), slog.Int("pid", int(pid))}
	}
	if address := p.Address(); address.IsValid() {
		return []slog.Attr{slog.String("peer", address.String())}
	}
	return nil
}
