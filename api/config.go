package api

import (
	"io/fs"
	"log/slog"
	"net"

	"github.com/tokend/tokend/api/internal/logbuffer"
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

	// Inherited are open TCP or unix listeners, as from systemd, by name. Those
	// named "saslauthd" and "metrics" serve what those words say. Any other is
	// like Listen if it is TCP, and replaces Socket if it is not.
	Inherited map[string][]net.Listener

	// StateDir, if set, is where usage.db is kept. Without it nothing is counted,
	// and a token that has a quota is unavailable.
	StateDir string
	// ClientAddressHeader names a header in which a proxy gives the client's
	// address. Its last address is logged, and checked against a token's ranges.
	ClientAddressHeader string

	Verifier verifycache.Options
	Version  string       // reported by /v1/status and /metrics
	Logger   *slog.Logger // nil is silent; see LogBuffer
}

// Check reports settings that contradict each other or are unsafe.
func (c Config) Check() error { return c.sockets().Check() }

func (c Config) sockets() transport.Config {
	return transport.Config{
		Socket: c.Socket, SaslauthdSocket: c.SaslauthdSocket, SocketMode: c.SocketMode, SocketGroup: c.SocketGroup,
		Listen: c.Listen, MetricsListen: c.MetricsListen, TLSCert: c.TLSCert, TLSKey: c.TLSKey, Plaintext: c.Plaintext,
		Inherited: c.Inherited, ListenFlag: "--listen",
	}
}

// A LogBuffer is a [slog.Handler] that never makes its caller wait. While 48 MiB
// of records are waiting it drops new ones, and later logs how many. Call its
// Flush method before the program exits.
//
// A [Server] puts one in front of [Config.Logger], unless that has one already.
// Make your own to give the same logger to shadow.Open, since requests wait
// while the store logs a change.
type LogBuffer = logbuffer.Handler

// NewLogBuffer returns a buffer in front of next.
func NewLogBuffer(next slog.Handler) *LogBuffer { return logbuffer.New(next) }
