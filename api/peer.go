package api

import (
	"bytes"
	"cmp"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"syscall"

	"github.com/valyala/fasthttp"
)

// A peer is who sent a request. It is cheap to make; the work of describing it
// is done only for a line that is logged.
type peer struct {
	socket  net.Conn
	headers *fasthttp.RequestHeader // nil without HTTP
	// addressHeader names the header in which a proxy gives its client's address.
	addressHeader string
}

func (s *Server) peerOf(ctx *fasthttp.RequestCtx) peer {
	return peer{ctx.Conn().(*conn).socket, &ctx.Request.Header, s.config.ClientAddressHeader}
}

func (p peer) attrs() []slog.Attr {
	var attrs []slog.Attr
	if caller, err := credentialsOf(p.socket); err == nil {
		attrs = append(attrs, slog.Uint64("uid", uint64(caller.Uid)), slog.Int("pid", int(caller.Pid)))
	} else if p.socket != nil {
		attrs = append(attrs, slog.String("peer", p.socket.RemoteAddr().String()))
	}
	if client, ok := p.clientAddress(); ok {
		attrs = append(attrs, slog.String("client", client.String()))
	}
	return attrs
}

// clientAddress takes the last address of a list, which is the one that the
// nearest proxy added. Text that is no address stays out of the log.
func (p peer) clientAddress() (netip.Addr, bool) {
	if p.addressHeader == "" {
		return netip.Addr{}, false
	}
	list := bytes.Join(p.headers.PeekAll(p.addressHeader), []byte(","))
	last := string(bytes.TrimSpace(list[bytes.LastIndexByte(list, ',')+1:]))
	address, _ := netip.ParseAddr(last)
	withPort, _ := netip.ParseAddrPort(last)
	address = cmp.Or(address, withPort.Addr()).WithZone("") // a zone is free text
	return address, address.IsValid()
}

// credentialsOf asks the kernel who is at the other end of a unix socket.
func credentialsOf(socket net.Conn) (caller *syscall.Ucred, err error) {
	local, ok := socket.(*net.UnixConn)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	raw, err := local.SyscallConn()
	if err != nil {
		return nil, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		caller, err = syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED)
	})
	return caller, cmp.Or(controlErr, err)
}
