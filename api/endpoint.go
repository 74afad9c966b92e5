package api

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/tokend/tokend/verifycache"
)

// The names of inherited listeners that mean something.
const (
	saslauthdName = "saslauthd"
	metricsName   = "metrics"
)

// A role is what a listener serves. Roles are bits, so that a route can name several.
type role uint8

const (
	localRole role = 1 << iota
	networkRole
	metricsRole
	saslauthdRole
)

func (r role) String() string {
	return map[role]string{localRole: "all routes", networkRole: "verdicts", metricsRole: metricsName, saslauthdRole: saslauthdName}[r]
}

type endpoint struct {
	role     role
	listener net.Listener
}

func (s *Server) openEndpoints() error {
	c := s.config
	for name, listeners := range c.Inherited {
		for _, l := range listeners {
			s.endpoints = append(s.endpoints, endpoint{inheritedRole(name, l), l})
		}
	}
	if slices.ContainsFunc(s.endpoints, func(e endpoint) bool { return e.role == localRole }) {
		c.Socket = ""
	} else if c.Socket == "" {
		return errors.New("the socket's path is empty")
	}
	// The main socket comes last, so that who finds it open can rely on the others.
	for _, wanted := range []struct {
		role    role
		address string
	}{{networkRole, c.Listen}, {metricsRole, c.MetricsListen}, {saslauthdRole, c.SaslauthdSocket}, {localRole, c.Socket}} {
		if wanted.address == "" {
			continue
		}
		l, err := c.listen(wanted.role, wanted.address)
		if err != nil {
			return err
		}
		s.endpoints = append(s.endpoints, endpoint{wanted.role, l})
	}
	return s.addGates()
}

func (s *Server) addGates() error {
	var descriptors syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &descriptors); err != nil {
		return fmt.Errorf("cannot read the limit on open files: %w", err)
	}
	places := placesFor(len(s.endpoints), descriptors.Cur)
	if places < maxConnections {
		s.log.Warn("the limit on open files leaves room for fewer connections than usual",
			"open_files", descriptors.Cur, "connections_per_listener", places)
	}
	for i, e := range s.endpoints {
		g := &gate{
			Listener: e.listener, places: places, full: fullReply, refusals: s.refusals,
			turningAway: make(chan struct{}, maxTurningAway), held: make(map[*conn]struct{}),
		}
		if e.role == saslauthdRole {
			g.full = saslauthdReply(verifycache.Busy)
		} else if e.role == networkRole && s.certificate != nil {
			g.tls = &tls.Config{GetCertificate: s.certificate.get, MinVersion: tls.VersionTLS12}
		}
		s.endpoints[i].listener = g
	}
	return nil
}

func inheritedRole(name string, l net.Listener) role {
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

func (c Config) listen(r role, address string) (net.Listener, error) {
	if r == localRole || r == saslauthdRole {
		l, err := listenUnix(address, cmp.Or(c.SocketMode, 0o660), c.SocketGroup)
		if err != nil {
			return nil, fmt.Errorf("cannot listen on %s: %w", address, err)
		}
		return l, nil
	}
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err == nil && r == networkRole {
		err = c.checkExposure(resolved) // a name need not resolve as it did for Check
	}
	if err != nil {
		return nil, err
	}
	return net.ListenTCP("tcp", resolved)
}

// A certificate is a TLS key pair that can be replaced while it is in use.
type certificate struct {
	certFile, keyFile string
	current           atomic.Pointer[tls.Certificate]
}

func (c *certificate) load() error {
	pair, err := tls.LoadX509KeyPair(c.certFile, c.keyFile)
	if err != nil {
		return fmt.Errorf("cannot load the TLS certificate %s with the key %s: %w", c.certFile, c.keyFile, err)
	}
	c.current.Store(&pair)
	return nil
}

func (c *certificate) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return c.current.Load(), nil
}
