package main

import (
	"context"
	"errors"
	"os"
	"runtime/debug"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/shadow"
)

// gcPercent is lower than Go's 100. The heap is mostly the store, which stays,
// and a cache hit leaves almost no garbage, so room to double would be wasted.
const gcPercent = 40

// runDaemon verifies against the store at path until the process is told to stop.
// With warmRestart it takes its cache from systemd, and leaves it there at the end.
func runDaemon(ctx context.Context, path string, options shadow.Options, config api.Config, warmRestart bool) error {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	return runService(ctx, config.Logger, func() (service, error) {
		store, err := shadow.Open(path, options)
		if err != nil {
			return service{}, err
		}
		server, err := api.Listen(store, config)
		if err != nil {
			store.Close()
			return service{}, err
		}
		// This comes last, so that a start that fails leaves the handover for the next.
		takeHandover(config.Logger, server, warmRestart)
		return service{
			serve: func(ctx context.Context) error {
				defer store.Close()
				err := server.Serve(ctx)
				if warmRestart {
					if err := leaveHandover(server); err != nil {
						config.Logger.Warn("cannot hand the cache to systemd", "error", err.Error())
					}
				}
				return err
			},
			reload: server.Reload,
			responds: func(ctx context.Context) bool {
				// A bad file counts as a response, since a restart would not fix it.
				_, err := store.Snapshot(ctx)
				return !errors.Is(err, context.DeadlineExceeded)
			},
		}, nil
	})
}
