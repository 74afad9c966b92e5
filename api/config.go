package api

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"

	"github.com/tokend/tokend/verifycache"
)

// Config says where a [Server] listens and how it behaves. Only Socket is required.
type Config struct {
	// Socket is the path of the unix socket that serves every route.
	Socket string
	// SaslauthdSocket, if set, is the path of a socket that speaks saslauthd's protocol.
	SaslauthdSocket string
	// SocketMode and SocketGroup (a name or number) apply to both. They default
	// to 0660 and the process's group.
	SocketMode  fs.FileMode
	SocketGroup string

	// Listen, if set, is a HOST:PORT that serves the verifying routes and the
	// probes. Unless it is loopback it needs TLSCert and TLSKey, or Plaintext.
	Listen          string
	TLSCert, TLSKey string
	Plaintext       bool
	// MetricsListen, if set, is a HOST:PORT that serves the metrics and the probes.
	MetricsListen string

	// Inherited are open listeners, as from systemd, by name. Those named
	// "saslauthd" and "metrics" serve what those words say. Any other is like
	// Listen if it is TCP, and takes the place of Socket if it is not.
	Inherited map[string][]net.Listener

	// StateDir, if set, is where the last use of tokens is kept.
	StateDir string
	// ClientAddressHeader names a header in which a proxy gives the client's
	// address. It goes into the log and into no verdict.
	ClientAddressHeader string

	Verifier verifycache.Options
	Version  string       // reported by /v1/status and /metrics
	Logger   *slog.Logger // nil is silent
}

// Check reports settings that contradict each other or are unsafe.
func (c Config) Check() error {
	var verifying []*net.TCPAddr
	for name, listeners := range c.Inherited {
		for _, l := range listeners {
			address, isTCP := l.Addr().(*net.TCPAddr)
			if isTCP && name == saslauthdName {
				return errors.New("the saslauthd socket must be a unix socket: its protocol has no encryption")
			}
			if isTCP && name != metricsName {
				verifying = append(verifying, address)
			}
		}
	}
	if c.Listen != "" {
		address, err := net.ResolveTCPAddr("tcp", c.Listen)
		if err != nil {
			return fmt.Errorf("--listen needs HOST:PORT: %w", err)
		}
		verifying = append(verifying, address)
	}
	if _, _, err := net.SplitHostPort(c.MetricsListen); c.MetricsListen != "" && err != nil {
		return fmt.Errorf("--metrics-listen needs HOST:PORT: %w", err)
	}

	switch {
	case (c.TLSCert == "") != (c.TLSKey == ""):
		return errors.New("--tls-cert and --tls-key go together")
	case c.TLSCert != "" && c.Plaintext:
		return errors.New("--plaintext contradicts --tls-cert")
	case c.TLSCert != "" && len(verifying) == 0:
		return errors.New("--tls-cert needs --listen")
	}
	for _, address := range verifying {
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
	return fmt.Errorf("%s is not loopback, so secrets would cross the network readable: give --tls-cert and --tls-key, or --plaintext", address)
}
