package main

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"strconv"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/cmd/tokend/internal/service"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

func serveVerb() *cli.Command {
	return &cli.Command{
		Name:  "serve",
		Usage: "run the daemon",
		Description: "Stays in the foreground and logs to stderr. SIGTERM finishes the requests in hand\n" +
			"and exits. SIGHUP reads the file and the certificate again.",
		UsageText: "tokend serve --file ./token.shadow --socket ./tokend.sock\n" +
			"tokend serve --listen :9470 --tls-cert cert.pem --tls-key key.pem",
		Flags: withVariables("TOKEND",
			textFlagOr("socket-mode", "0660", "the octal `MODE` of the unix sockets"),
			textFlag("socket-group", "the `GROUP` of the unix sockets, by name or number"),
			textFlag("listen", "also give verdicts on TCP, at `HOST:PORT`"),
			textFlag("tls-cert", "the certificate chain for --listen, a PEM file at `PATH`"),
			textFlag("tls-key", "its private key, a PEM file at `PATH`"),
			switchFlag("plaintext", "allow --listen without TLS on an address that is not loopback"),
			textFlag("metrics-listen", "also serve the metrics and probes at `HOST:PORT`"),
			textFlag("saslauthd-socket", "also speak saslauthd's protocol, on a unix socket at `PATH`"),
			textFlag("state-dir", "keep usage and quotas in `DIR`; without it a token with a quota is unavailable"),
			switchFlag("no-warm-restart", "hand no cache to systemd at shutdown, and take none from it"),
			switchFlag("no-cache", "start with the cache disabled"),
			numberFlag("cache-size", verifycache.DefaultCacheSize, "remember at most `N` correct secrets"),
			numberFlag("guess-rate", verifycache.DefaultGuessRate,
				"let each id try `N` new short secrets a second; 0 for no limit"),
			textFlag("client-address-header",
				"take the client's address, for cidrs and the log, from the header `NAME`"),
			textFlagOr("log-format", "text", "the log's `FORMAT`: text or json"),
			remoteFlag(), proxmoxFlag(), proxmoxSecretsFlag(),
		),
		Action: serve,
	}
}

func serve(c *cli.Context) error {
	config, err := serverConfig(c)
	if err != nil {
		return misused(c.Command, err)
	}
	log, flush, err := newLogger(c)
	if err != nil {
		return misused(c.Command, err)
	}
	defer flush()
	config.Logger = log
	if config.Inherited, err = service.Listeners(); err != nil {
		return err
	}
	if err := config.Check(); err != nil {
		return misused(c.Command, err)
	}
	options, err := storeOptions(c)
	if err != nil {
		return err
	}
	options.Logger = config.Logger
	err = runDaemon(c.Context, c.String("file"), options, config, !c.Bool("no-warm-restart"))
	if errors.Is(err, fs.ErrNotExist) && config.TLSCert == "" {
		return hinted{err, "make the socket's directory, or choose another path"}
	}
	return err
}

func serverConfig(c *cli.Context) (api.Config, error) {
	config := api.Config{
		Version: version, StateDir: c.String("state-dir"), ClientAddressHeader: c.String("client-address-header"),
		Socket: c.String("socket"), SaslauthdSocket: c.String("saslauthd-socket"),
		SocketGroup: c.String("socket-group"), Listen: c.String("listen"), MetricsListen: c.String("metrics-listen"),
		TLSCert: c.String("tls-cert"), TLSKey: c.String("tls-key"), Plaintext: c.Bool("plaintext"),
		Verifier: verifycache.Options{
			NoCache: c.Bool("no-cache"), CacheSize: c.Int("cache-size"), GuessRate: c.Int("guess-rate"),
		},
	}
	switch {
	case config.Verifier.CacheSize < 1:
		return config, errors.New("--cache-size must be at least 1; --no-cache turns the cache off")
	case config.Verifier.GuessRate < 0:
		return config, errors.New("--guess-rate cannot be negative; 0 is no limit")
	case config.Verifier.GuessRate == 0:
		config.Verifier.GuessRate = -1 // in the options, zero is the default
	}
	var err error
	config.SocketMode, err = socketMode(c)
	return config, err
}

// socketMode reads --socket-mode.
func socketMode(c *cli.Context) (fs.FileMode, error) {
	mode, err := strconv.ParseUint(c.String("socket-mode"), 8, 9)
	if err != nil || mode&0o222 == 0 {
		return 0, errors.New("--socket-mode must be an octal mode that lets someone write, such as 0660")
	}
	return fs.FileMode(mode), nil
}

// newLogger logs to stderr as --log-format says, and never waits for it. Call
// flush before exiting.
func newLogger(c *cli.Context) (log *slog.Logger, flush func(), err error) {
	handler, err := service.LogHandler(c.String("log-format"))
	if err != nil {
		return nil, nil, err
	}
	buffer := api.NewLogBuffer(handler)
	return slog.New(buffer), buffer.Flush, nil
}

// runDaemon verifies against the store at path until the process is told to stop.
// With warmRestart it takes its cache from systemd, and leaves it there at the end.
func runDaemon(ctx context.Context, path string, options shadow.Options, config api.Config, warmRestart bool) error {
	return service.Run(ctx, config.Logger, version, func() (service.Service, error) {
		store, err := shadow.Open(path, options)
		if err != nil {
			return service.Service{}, err
		}
		server, err := api.Listen(store, config)
		if err != nil {
			store.Close()
			return service.Service{}, err
		}
		// This comes last, so that a start that fails leaves the handover for the next.
		service.TakeHandover(config.Logger, server, warmRestart)
		return service.Service{
			Serve: func(ctx context.Context) error {
				defer store.Close()
				err := server.Serve(ctx)
				if warmRestart {
					if err := service.LeaveHandover(server); err != nil {
						config.Logger.Warn("cannot hand the cache to systemd", "error", err.Error())
					}
				}
				return err
			},
			Reload:   server.Reload,
			Responds: storeResponds(store),
		}, nil
	})
}

// storeResponds tells the watchdog whether the store answers. A bad file counts as an
// answer, since a restart would not fix it.
func storeResponds(store *shadow.Store) func(context.Context) bool {
	return func(ctx context.Context) bool {
		_, err := store.Snapshot(ctx)
		return !errors.Is(err, context.DeadlineExceeded)
	}
}
