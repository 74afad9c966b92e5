package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
	systemd "github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sys/unix"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/shadow"
)

// gcPercent is lower than Go's 100. The heap is mostly the store, which stays,
// and a cache hit leaves almost no garbage, so room to double would be wasted.
const gcPercent = 40

// runDaemon is the life of the daemon's process: its signals, and its talk with
// systemd, which is silent where there is none.
func runDaemon(ctx context.Context, path string, options shadow.Options, config api.Config) error {
	log := config.Logger
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGTERM, os.Interrupt)
	defer stop()
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	signal.Ignore(syscall.SIGPIPE) // losing the log's reader is no reason to stop answering

	log.Info("starting", "version", version)
	if err := hideMemory(); err != nil {
		log.Warn("cannot turn off core dumps and tracing", "error", err.Error())
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	store, err := shadow.Open(path, options)
	if err != nil {
		return err
	}
	defer store.Close()
	server, err := api.Listen(store, config)
	if err != nil {
		return err
	}

	served := make(chan error, 1)
	go func() { served <- server.Serve(ctx) }()
	notify(log, systemd.SdNotifyReady)
	go feedWatchdog(ctx, log, store)
	for stopping := ctx.Done(); ; {
		select {
		case <-hangups:
			server.Reload()
		case <-stopping:
			stopping = nil
			stop() // a second signal ends the process at once
			notify(log, systemd.SdNotifyStopping)
			log.Info("stopping")
		case err := <-served:
			return err
		}
	}
}

// hideMemory turns off core dumps, and tracing by other processes of the same
// user. Requests hold secrets, and the cache's key lies beside its tags.
func hideMemory() error {
	return cmp.Or(unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0), unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}))
}

// inheritedListeners returns the sockets that systemd has opened, by name.
func inheritedListeners() (map[string][]net.Listener, error) {
	listeners := make(map[string][]net.Listener)
	for _, f := range activation.Files(true) {
		l, err := net.FileListener(f)
		if err != nil {
			return nil, fmt.Errorf("cannot serve the socket %q from systemd, which must be a ListenStream: %w", f.Name(), err)
		}
		listeners[f.Name()] = append(listeners[f.Name()], l)
		f.Close() // the listener has its own descriptor
	}
	return listeners, nil
}

func notify(log *slog.Logger, state string) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		log.Warn("cannot notify systemd", "state", state, "error", err.Error())
	}
}

// feedWatchdog vouches for the daemon while its store answers. A bad file is an
// answer, and one that a restart would not mend.
func feedWatchdog(ctx context.Context, log *slog.Logger, store *shadow.Store) {
	timeout, err := systemd.SdWatchdogEnabled(false)
	if err != nil {
		log.Warn("cannot read systemd's watchdog settings", "error", err.Error())
	}
	if timeout == 0 {
		return
	}
	for tick := time.Tick(timeout / 4); ctx.Err() == nil; <-tick {
		bounded, cancel := context.WithTimeout(ctx, timeout/2)
		if _, err := store.Snapshot(bounded); !errors.Is(err, context.DeadlineExceeded) {
			notify(log, systemd.SdNotifyWatchdog)
		}
		cancel()
	}
}
