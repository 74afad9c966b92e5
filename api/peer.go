package api

import (
	"bytes"
	"log/slog"
	"net/netip"

	"github.com/tokend/tokend/api/internal/transport"
)

// A peer is who sent a request, for the log.
type peer struct {
	transport.Peer
	client netip.Addr // on whose behalf, if it said so
}

func (s *Server) peerOf(c call) peer { return peer{c.Peer, s.clientAddress(c.Request)} }

// withClient returns the client's address, if it is known, and then attr.
func (p peer) withClient(attr slog.Attr) []slog.Attr {
	if p.client.IsValid() {
		return []slog.Attr{slog.String("client", p.client.String()), attr}
	}
	return []slog.Attr{attr}
}

// clientAddress returns the last address in [Config.ClientAddressHeader], which
// the nearest proxy added. Earlier ones may be the client's own invention, so if
// the last is no address, the address is unknown.
func (s *Server) clientAddress(r *transport.Request) netip.Addr {
	if s.config.ClientAddressHeader == "" {
		return netip.Addr{}
	}
	list, lines := r.Header(s.config.ClientAddressHeader)
	if lines == 0 {
		return netip.Addr{}
	}
	address, _ := parseAddress(string(bytes.TrimSpace(list[bytes.LastIndexByte(list, ',')+1:])))
	return address
}

// parseAddress drops a port, and a zone, which is free text.
func parseAddress(text string) (address netip.Addr, ok bool) {
	address, err := netip.ParseAddr(text)
	if err != nil {
		withPort, _ := netip.ParseAddrPort(text)
		address = withPort.Addr()
	}
	return address.WithZone(""), address.IsValid()
}

// parseGivenAddress also takes, as an unknown address, what proxies and Go
// programs have for a client on a unix socket.
func parseGivenAddress(text string) (address netip.Addr, ok bool) {
	if text == "" || text == "unix:" || text == "@" {
		return netip.Addr{}, true
	}
	return parseAddress(text)
}
