package transport

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

// A Role is what a listener serves. Roles are bits, so that a route can name several.
type Role uint8

const (
	Local     Role = 1 << iota // the main unix socket
	Network                    // a TCP port that carries secrets
	Metrics                    // a TCP port that carries none
	Saslauthd                  // a unix socket that speaks saslauthd's protocol and not HTTP
)

// A Listener is a listening socket and how to serve it.
type Listener struct {
	net.Listener
	Role           Role
	TLS            *tls.Config // nil for none
	MaxConnections int
}

// Config says where a server listens. Its fields are those of api.Config, which explains them.
type Config struct {
	Socket, SaslauthdSocket string
	SocketMode              fs.FileMode
	SocketGroup             string

	Listen, MetricsListen string
	TLSCert, TLSKey       string
	Plaintext             bool

	Inherited map[string][]net.Listener

	// ListenFlag is the flag that sets Listen, for errors.
	ListenFlag string
}

// Check reports settings that contradict each other, or that would send secrets
// over a network unencrypted.
func (c Config) Check() error {
	var exposed []*net.TCPAddr
	for _, l := range c.inherited() {
		switch address, isTCP := l.Addr().(*net.TCPAddr); {
		case isTCP && l.Role == Saslauthd:
			return errors.New("the saslauthd socket must be a unix socket: its protocol has no encryption")
		case isTCP && l.Role == Network:
			exposed = append(exposed, address)
		}
	}
	if _, _, err := net.SplitHostPort(c.MetricsListen); c.MetricsListen != "" && err != nil {
		return fmt.Errorf("--metrics-listen needs HOST:PORT: %w", err)
	}
	if c.Listen != "" {
		address, err := net.ResolveTCPAddr("tcp", c.Listen)
		if err != nil {
			return fmt.Errorf("%s needs HOST:PORT: %w", c.ListenFlag, err)
		}
		exposed = append(exposed, address)
	}
	switch {
	case (c.TLSCert == "") != (c.TLSKey == ""):
		return errors.New("--tls-cert and --tls-key go together")
	case c.TLSCert != "" && c.Plaintext:
		return errors.New("--plaintext contradicts --tls-cert")
	case c.TLSCert != "" && len(exposed) == 0:
		return errors.New("--tls-cert needs " + c.ListenFlag)
	}
	for _, address := range exposed {
		if err := c.checkExposure(address); err != nil {
			return err
		}
	}
	return nil
}

func (c Config) checkExposure(address *net.TCPAddr) error {
	if address.IP.IsLoopback() || c.TLSCert != "" || c.Plaintext {
		return nil
	}
	return fmt.Errorf("%s is not loopback, so secrets would cross the network readable: "+
		"give --tls-cert and --tls-key, or --plaintext", address)
}

func (c Config) inherited() (listeners []Listener) {
	for name, named := range c.Inherited {
		for _, l := range named {
			role := Local
			switch {
			case name == "saslauthd":
				role = Saslauthd
			case name == "metrics":
				role = Metrics
			case l.Addr().Network() == "tcp":
				role = Network
			}
			listeners = append(listeners, Listener{Listener: l, Role: role})
		}
	}
	return listeners
}

// Open checks c and opens its sockets. The certificate is nil without TLS.
func (c Config) Open(log *slog.Logger) ([]Listener, *Certificate, error) {
	if err := c.Check(); err != nil {
		return nil, nil, err
	}
	var certificate *Certificate
	if c.TLSCert != "" {
		certificate = &Certificate{certFile: c.TLSCert, keyFile: c.TLSKey}
	}
	if err := certificate.Reload(); err != nil {
		return nil, nil, err
	}
	listeners, err := c.openSockets()
	if err == nil {
		err = shareConnections(listeners, log)
	}
	if err != nil {
		for _, l := range listeners {
			l.Close()
		}
		return nil, nil, err
	}
	for i, l := range listeners {
		if l.Role == Network && certificate != nil {
			listeners[i].TLS = certificate.tlsConfig()
		}
	}
	return listeners, certificate, nil
}

// openSockets returns those that are open, also with an error.
func (c Config) openSockets() ([]Listener, error) {
	listeners := c.inherited()
	if slices.ContainsFunc(listeners, func(l Listener) bool { return l.Role == Local }) {
		c.Socket = ""
	} else if c.Socket == "" {
		return listeners, errors.New("the socket's path is empty")
	}
	// The main socket comes last, so that a client that finds it open can rely on the others.
	for _, wanted := range []struct {
		role    Role
		address string
	}{{Network, c.Listen}, {Metrics, c.MetricsListen}, {Saslauthd, c.SaslauthdSocket}, {Local, c.Socket}} {
		if wanted.address == "" {
			continue
		}
		l, err := c.listen(wanted.role, wanted.address)
		if err != nil {
			return listeners, err
		}
		listeners = append(listeners, Listener{Listener: l, Role: wanted.role})
	}
	return listeners, nil
}

func (c Config) listen(role Role, address string) (net.Listener, error) {
	switch role {
	case Metrics:
		return net.Listen("tcp", address)
	case Network:
		// The address is checked again, because a name need not resolve as it did for Check.
		resolved, err := net.ResolveTCPAddr("tcp", address)
		if err == nil {
			err = c.checkExposure(resolved)
		}
		if err != nil {
			return nil, err
		}
		return net.ListenTCP("tcp", resolved)
	}
	l, err := listenUnix(address, cmp.Or(c.SocketMode, 0o660), c.SocketGroup)
	if err != nil {
		return nil, fmt.Errorf("cannot listen on %s: %w", address, err)
	}
	return l, nil
}

const maxSocketPath = 107

// listenUnix makes a socket that is at no moment more open than mode and group allow.
func listenUnix(path string, mode fs.FileMode, group string) (net.Listener, error) {
	switch {
	case strings.HasPrefix(path, "@"):
		return nil, errors.New("an abstract socket has no permissions, so anyone could ask; give a path")
	case len(path) > maxSocketPath:
		return nil, fmt.Errorf("a socket's path cannot be longer than %d bytes", maxSocketPath)
	}
	gid, err := groupID(group)
	if err != nil {
		return nil, err
	}
	if err := removeStale(path); err != nil {
		return nil, err
	}
	// Linux gives the file the mode that the socket has before it is bound.
	private := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) })
		return cmp.Or(controlErr, err)
	}}
	l, err := private.Listen(context.Background(), "unix", path)
	if opErr, ok := errors.AsType[*net.OpError](err); ok {
		return nil, opErr.Err // the caller names the path
	} else if err != nil {
		return nil, err
	}
	file, err := os.Lstat(path)
	if err == nil && gid >= 0 {
		err = os.Lchown(path, -1, gid)
	}
	if err == nil {
		err = os.Chmod(path, mode)
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	l.(*net.UnixListener).SetUnlinkOnClose(false)
	return &ownSocket{UnixListener: l.(*net.UnixListener), path: path, file: file}, nil
}

// groupID returns -1 for no group.
func groupID(group string) (int, error) {
	if group == "" {
		return -1, nil
	}
	if gid, err := strconv.Atoi(group); err == nil && gid >= 0 {
		return gid, nil
	}
	found, err := user.LookupGroup(group)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(found.Gid)
}

// removeStale removes a socket that nothing listens on, and nothing else.
func removeStale(path string) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case info.Mode().Type() != fs.ModeSocket:
		return errors.New("it exists and is not a socket")
	}
	conn, err := net.Dial("unix", path)
	if err == nil {
		conn.Close()
		return errors.New("another daemon is already listening there")
	}
	if !errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("it may be in use: %w", err)
	}
	return os.Remove(path)
}

// An ownSocket removes its file when it is closed, unless another has taken the path.
type ownSocket struct {
	*net.UnixListener
	path   string
	file   fs.FileInfo
	remove sync.Once
}

func (s *ownSocket) Close() error {
	s.remove.Do(func() {
		if now, err := os.Lstat(s.path); err == nil && os.SameFile(now, s.file) {
			os.Remove(s.path) // if this fails, the next start finds it stale
		}
	})
	return s.UnixListener.Close()
}
