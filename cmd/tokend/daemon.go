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
func runDaemon(ctx context.Context, path string, options shadow.Options, config api.Config) error {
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
		return service{
			serve: func(ctx context.Context) error {
				defer store.Close()
				return server.Serve(ctx)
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
