package shadow

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// badFileGrace is how long callers wait for a bad file, in case it is being rewritten.
	badFileGrace = 250 * time.Millisecond
	badFileRetry = 2 * time.Millisecond
)

var errClosed = errors.New("the store is closed")

// Options configure a [Store]. The zero value is ready to use.
type Options struct {
	// ProxmoxSecretsOnly accepts Proxmox Backup Server's flat file. Tokens that
	// its user.cfg disables or expires are then accepted all the same.
	ProxmoxSecretsOnly bool
	// Logger is told of each change, locked entry and bad file. Nil is silent.
	Logger *slog.Logger
}

// A Store follows the file at one path. It never writes it, and is safe for
// concurrent use.
//
// Its promise is that [Store.Snapshot] reflects every change that was visible at
// the path when it was called. One stat per call keeps that promise; watching
// the directory only gets the reading done early.
type Store struct {
	path    string
	proxmox bool
	log     *slog.Logger

	latest atomic.Pointer[reading]
	begun  atomic.Uint64 // readings begun so far

	turn      chan struct{} // a lock that a caller can stop waiting for; guards what follows
	file      *os.File      // the latest file, held so that its inode number is not reused
	listeners []func([]Change)
	closed    bool

	stopWatching func()
}

// Open starts following path. A missing or bad file is no error here: the store
// reports it from Snapshot until it is mended.
func Open(path string, options Options) (*Store, error) {
	s, err := newStore(path, options)
	if err == nil {
		s.startWatching(rearmInterval)
	}
	return s, err
}

func newStore(path string, options Options) (*Store, error) {
	if !filepath.IsAbs(path) {
		// filepath.Abs would resolve ".." by the text, and past a symlink name another file.
		dir, err := unix.Getwd()
		if err != nil {
			return nil, err
		}
		path = strings.TrimSuffix(dir, "/") + "/" + strings.TrimPrefix(path, "./")
	}
	s := &Store{
		path: path, proxmox: options.ProxmoxSecretsOnly, log: options.Logger,
		turn: make(chan struct{}, 1), stopWatching: func() {},
	}
	if s.log == nil {
		s.log = slog.New(slog.DiscardHandler)
	}
	s.latest.Store(&reading{})
	s.Reload()
	return s, nil
}

// Snapshot returns the file as it is now. It takes no lock unless the file has
// just changed. If the file is bad, it waits until that has lasted 250 ms and
// then says what is wrong.
func (s *Store) Snapshot(ctx context.Context) (*Snapshot, error) {
	for {
		r, err := s.current(ctx)
		if err != nil {
			return nil, err
		}
		if r.err == nil {
			return r.good, nil
		}
		if r.outlastsGrace(time.Now()) {
			return nil, r.err
		}
		select {
		case <-time.After(badFileRetry):
		case <-ctx.Done():
			return nil, r.err
		}
	}
}

// current returns a reading that covers the moment of the call: a settled one
// whose stamp the file still has, or one that began after the call.
func (s *Store) current(ctx context.Context) (*reading, error) {
	if r := s.latest.Load(); r.covers(s.path) {
		return r, nil
	}
	arrived := s.begun.Load()
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if s.closed {
		return nil, errClosed
	}
	if s.begun.Load() == arrived && !s.latest.Load().covers(s.path) {
		s.read()
	}
	return s.latest.Load(), nil
}

// Reload reads the file again, whatever its stamp says.
func (s *Store) Reload() {
	s.withTurn(func() {
		if !s.closed {
			s.read()
		}
	})
}

// OnChange has listener told which ids differ whenever a new snapshot is about
// to replace an earlier one. Callers of Snapshot wait meanwhile, so listener
// must be quick and must not call the store.
func (s *Store) OnChange(listener func([]Change)) {
	s.withTurn(func() { s.listeners = append(s.listeners, listener) })
}

// Status describes the latest reading of a store's file.
type Status struct {
	Path     string
	Err      error     // why the file is bad, or nil
	LastGood *Snapshot // for reports, never for verdicts; empty if there has been none
	LoadedAt time.Time // when LastGood was read; zero if there has been none
	Reloads  uint64    // how often one good snapshot has replaced another
}

// Status reports what the store last read, without looking at the file.
func (s *Store) Status() Status {
	r := s.latest.Load()
	status := Status{Path: s.path, Err: r.err, LastGood: r.good, LoadedAt: r.loadedAt, Reloads: r.reloads}
	if r.good == nil {
		status.LastGood = &Snapshot{}
	}
	return status
}

// Close stops following the file. Snapshot fails from then on.
func (s *Store) Close() (err error) {
	s.stopWatching()
	s.withTurn(func() {
		s.closed = true
		last := *s.latest.Load()
		last.settled, last.err = false, errClosed
		s.latest.Store(&last)
		err = s.hold(nil)
	})
	return err
}

func (s *Store) withTurn(do func()) {
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	do()
}

// hold keeps f open in place of the file that was held before.
func (s *Store) hold(f *os.File) (err error) {
	if s.file != nil {
		err = s.file.Close()
	}
	s.file = f
	return err
}
