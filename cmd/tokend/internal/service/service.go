// Package service is what a verb needs to run under systemd: signals, readiness and the
// watchdog, inherited sockets, the handover between restarts, and the journal.
// All of it works without systemd too.
package service

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
	systemd "github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sys/unix"
)

// startGCPercent holds while the store is first read, when pacing would cost many collections.
const startGCPercent = 40

// paceGC lets the heap grow by 16 MiB between collections, but by no less than a tenth and
// no more than Go's usual double. A large heap is mostly the store, which stays, so room
// for it to double would be wasted. It runs again after each collection.
func paceGC() {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(int(min(max(100*(16<<20)/(live[0].Value.Uint64()+1), 10), 100)))
	runtime.AddCleanup(new(*byte), func(struct{}) { paceGC() }, struct{}{})
}

// A Service is what a long-running verb does once it has started.
type Service struct {
	// Serve runs until ctx is done or it fails.
	Serve func(ctx context.Context) error
	// Reload handles SIGHUP. Without it the signal is ignored.
	Reload func()
	// Responds reports whether the service could do some work before ctx ended.
	// Without it, systemd's watchdog checks only that the process runs.
	Responds func(ctx context.Context) bool
}

// Run calls start, and runs the service that it returns until SIGTERM or
// SIGINT. It tells systemd, if there is one, when the service is ready or stopping.
func Run(ctx context.Context, log *slog.Logger, version string, start func() (Service, error)) error {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGTERM, os.Interrupt)
	defer stop()
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	signal.Ignore(syscall.SIGPIPE) // losing the log's reader is no reason to stop answering

	log.Info("starting", "version", version)
	if err := hideMemory(); err != nil {
		log.Warn("cannot turn off core dumps and tracing", "error", err.Error())
	}
	paced := os.Getenv("GOGC") == ""
	if paced {
		debug.SetGCPercent(startGCPercent)
	}
	s, err := start()
	if err != nil {
		return err
	}
	if paced {
		paceGC()
	}

	served := make(chan error, 1)
	go func() { served <- s.Serve(ctx) }()
	notify(log, systemd.SdNotifyReady)
	go feedWatchdog(ctx, log, s.Responds)
	for stopping := ctx.Done(); ; {
		select {
		case <-hangups:
			if s.Reload != nil {
				s.Reload()
			}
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
// user, because the process's memory holds secrets.
func hideMemory() error {
	return cmp.Or(unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0), unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}))
}

// inheritedFiles returns what systemd has passed to the process: its sockets,
// and the content of its file descriptor store.
var inheritedFiles = sync.OnceValue(func() []*os.File { return activation.Files(true) })

// Listeners returns the sockets that systemd has opened, by name.
func Listeners() (map[string][]net.Listener, error) {
	listeners := make(map[string][]net.Listener)
	for _, f := range inheritedFiles() {
		if f.Name() == handoverName {
			continue
		}
		l, err := net.FileListener(f)
		if err != nil {
			return nil, fmt.Errorf("cannot serve the socket %q from systemd, which must be a ListenStream: %w",
				f.Name(), err)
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

// feedWatchdog keeps systemd from restarting the service for as long as it responds.
func feedWatchdog(ctx context.Context, log *slog.Logger, responds func(context.Context) bool) {
	timeout, err := systemd.SdWatchdogEnabled(false)
	if err != nil {
		log.Warn("cannot read systemd's watchdog settings", "error", err.Error())
	}
	if timeout == 0 {
		return
	}
	for tick := time.Tick(timeout / 4); ctx.Err() == nil; <-tick {
		bounded, cancel := context.WithTimeout(ctx, timeout/2)
		if responds == nil || responds(bounded) {
			notify(log, systemd.SdNotifyWatchdog)
		}
		cancel()
	}
}
