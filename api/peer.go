package api

import (
	"bytes"
	"cmp"
	"log/slog"
	"net/netip"

	"github.com/tokend/tokend/api/internal/transport"
)

// A peer is who sent a request. It is cheap to make; the work of describing it
// is done only for a line that is logged.
type peer struct {
	transport.Peer
	request *transport.Request // nil for a connection that has sent none
	// addressHeader names the header in which a proxy gives its client's address.
	addressHeader string
}

func (s *Server) peerOf(c call) peer {
	return peer{c.Peer, c.Request, s.config.ClientAddressHeader}
}

func (p peer) attrs() []slog.Attr {
	attrs := p.Attrs()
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
	list := bytes.Join(p.request.Headers(p.addressHeader), []byte(","))
	last := string(bytes.TrimSpace(list[bytes.LastIndexByte(list, ',')+1:]))
	address, _ := netip.ParseAddr(last)
	withPort, _ := netip.ParseAddrPort(last)
	address = cmp.Or(address, withPort.Addr()).WithZone("") // a zone is free text
	return address, address.IsValid()
}
