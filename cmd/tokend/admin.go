package main

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"slices"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/api/admin"
	"github.com/tokend/tokend/cmd/tokend/internal/service"
	"github.com/tokend/tokend/shadow"
)

const defaultAdminSocket = "/run/tokend/admin.sock"

func adminVerb() *cli.Command {
	return &cli.Command{
		Name:  "admin",
		Usage: "serve the management API",
		Description: "Lets issuers create, change and revoke tokens over HTTP. It logs and takes signals\n" +
			"as serve does.",
		UsageText: "tokend admin --file ./token.shadow --admin-socket ./admin.sock",
		// The variables are not the daemon's, whose group or --plaintext must not open this API too.
		Flags: append(withVariables("TOKEND_ADMIN",
			textFlagOr("admin-socket", defaultAdminSocket, "serve on a unix socket at `PATH`"),
			textFlagOr("socket-mode", "0660", "that socket's octal `MODE`"),
			textFlag("socket-group", "its `GROUP`, by name or number"),
			textFlag("admin-listen", "also serve on TCP, at `HOST:PORT`"),
			textFlag("tls-cert", "the certificate chain for --admin-listen, a PEM file at `PATH`"),
			textFlag("tls-key", "its private key, a PEM file at `PATH`"),
			switchFlag("plaintext", "allow --admin-listen without TLS on an address that is not loopback"),
			remoteFlag(),
			textFlagOr("log-format", "text", "the log's `FORMAT`: text or json"),
		), stateDirFlag()),
		Action: serveAdmin,
	}
}

func serveAdmin(c *cli.Context) error {
	config, err := adminConfig(c)
	if err != nil {
		return err
	}
	backend, err := openBackend(c)
	if err != nil {
		return err
	}
	defer backend.Close()
	buffer := api.NewLogBuffer(config.Logger.Handler())
	defer buffer.Flush()
	log := slog.New(buffer)
	return service.Run(c.Context, log, version, func() (service.Service, error) {
		// It has no logger, because the daemon logs its changes.
		store, err := shadow.Open(c.String("file"), shadow.Options{AllowRemoteFS: c.Bool("allow-remote-fs")})
		if err != nil {
			return service.Service{}, err
		}
		if err := store.Status().Err; err != nil {
			log.Warn("every request gets 503 until the store can be used", "error", err.Error())
		}
		server, err := admin.Listen(store, backend, config)
		if err != nil {
			store.Close()
			if errors.Is(err, fs.ErrNotExist) && config.TLSCert == "" {
				err = hinted{err, "make the socket's directory, or choose another path"}
			}
			return service.Service{}, err
		}
		return service.Service{
			Serve: func(ctx context.Context) error {
				defer store.Close()
				return server.Serve(ctx)
			},
			Reload: func() {
				if err := server.Reload(); err != nil {
					log.Error("keeping the old certificate", "error", err.Error())
				} else {
					log.Info("reloaded")
				}
			},
			Responds: storeResponds(store),
		}, nil
	})
}

func adminConfig(c *cli.Context) (admin.Config, error) {
	inherited, err := service.Listeners()
	if err != nil {
		return admin.Config{}, err
	}
	mode, modeErr := socketMode(c)
	handler, logErr := service.LogHandler(c.String("log-format"))
	config := admin.Config{
		Socket: c.String("admin-socket"), SocketMode: mode, SocketGroup: c.String("socket-group"),
		Listen: c.String("admin-listen"), TLSCert: c.String("tls-cert"), TLSKey: c.String("tls-key"),
		Plaintext: c.Bool("plaintext"),
		Inherited: slices.Concat(slices.Collect(maps.Values(inherited))...),
		StateDir:  c.String("state-dir"),
	}
	if err := cmp.Or(modeErr, logErr, config.Check()); err != nil {
		return admin.Config{}, misused(c.Command, err)
	}
	config.Logger = slog.New(handler) // not buffered, since the line of an edit must not be dropped
	return config, nil
}
