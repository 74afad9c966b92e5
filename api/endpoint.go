package api

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/tokend/tokend/api/internal/transport"
)

// The names of inherited listeners that mean something.
const (
	saslauthdName = "saslauthd"
	metricsName   = "metrics"
)

// A role is what a listener serves. Roles are bits, so that a route can name several.
const (
	localRole transport.Role = 1 << iota
	networkRole
	metricsRole
	saslauthdRole
)

var roleNames = map[transport.Role]string{
	localRole: "all routes", networkRole: "verdicts", metricsRole: metricsName, saslauthdRole: saslauthdName,
}

func (s *Server) openListeners() error {
	c := s.config
	for name, listeners := range c.Inherited {
		for _, l := range listeners {
			s.addListener(inheritedRole(name, l), l)
		}
	}
	if slices.ContainsFunc(s.listeners, func(l transport.Listener) bool { return l.Role == localRole }) {
		c.Socket = ""
	} else if c.Socket == "" {
		return errors.New("the socket's path is empty")
	}
	// The main socket comes last, so that a client that finds it open can rely on the others.
	for _, wanted := range []struct {
		role    transport.Role
		address string
	}{{networkRole, c.Listen}, {metricsRole, c.MetricsListen}, {saslauthdRole, c.SaslauthdSocket}, {localRole, c.Socket}} {
		if wanted.address == "" {
			continue
		}
		l, err := c.listen(wanted.role, wanted.address)
		if err != nil {
			return err
		}
		s.addListener(wanted.role, l)
	}
	return s.limitConnections()
}

func (s *Server) addListener(role transport.Role, l net.Listener) {
	listener := transport.Listener{Listener: l, Role: role, Saslauthd: role == saslauthdRole}
	if role == networkRole {
		listener.TLS = s.certificate.TLSConfig()
	}
	s.listeners = append(s.listeners, listener)
}

func (s *Server) limitConnections() error {
	connections, openFiles, err := transport.ConnectionsPerListener(len(s.listeners))
	if err != nil {
		return err
	}
	if connections < transport.MaxConnections {
		s.log.Warn("the limit on open files leaves room for fewer connections than usual",
			"open_files", openFiles, "connections_per_listener", connections)
	}
	for i := range s.listeners {
		s.listeners[i].MaxConnections = connections
	}
	return nil
}

func inheritedRole(name string, l net.Listener) transport.Role {
	switch {
	case name == saslauthdName:
		return saslauthdRole
	case name == metricsName:
		return metricsRole
	case l.Addr().Network() == "tcp":
		return networkRole
	}
	return localRole
}

func (c Config) listen(role transport.Role, address string) (net.Listener, error) {
	switch role {
	case networkRole:
		return c.security().Listen(address)
	case metricsRole:
		return net.Listen("tcp", address)
	}
	l, err := transport.ListenUnix(address, cmp.Or(c.SocketMode, 0o660), c.SocketGroup)
	if err != nil {
		return nil, fmt.Errorf("cannot listen on %s: %w", address, err)
	}
	return l, nil
}
