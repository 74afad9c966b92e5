package api

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"

	"github.com/tokend/tokend/api/internal/transport"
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
	// Listen if it is TCP, and replaces Socket if it is not.
	Inherited map[string][]net.Listener

	// StateDir, if set, is where the last use of tokens is kept.
	StateDir string
	// ClientAddressHeader names a header in which a proxy gives the client's
	// address. Its last address is logged, and checked against a token's ranges.
	ClientAddressHeader string

	Verifier verifycache.Options
	Version  string       // reported by /v1/status and /metrics
	Logger   *slog.Logger // nil is silent; see LogBuffer
}

// Check reports settings that contradict each other or are unsafe.
func (c Config) Check() error {
	var verifying []net.Listener
	for name, listeners := range c.Inherited {
		for _, l := range listeners {
			if _, isTCP := l.Addr().(*net.TCPAddr); isTCP && name == saslauthdName {
				return errors.New("the saslauthd socket must be a unix socket: its protocol has no encryption")
			}
			if name != metricsName {
				verifying = append(verifying, l)
			}
		}
	}
	if _, _, err := net.SplitHostPort(c.MetricsListen); c.MetricsListen != "" && err != nil {
		return fmt.Errorf("--metrics-listen needs HOST:PORT: %w", err)
	}
	return c.security().Check("--listen", c.Listen, verifying)
}

func (c Config) security() transport.Security {
	return transport.Security{CertFile: c.TLSCert, KeyFile: c.TLSKey, Plaintext: c.Plaintext}
}
