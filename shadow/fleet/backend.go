package fleet

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// contentionLimit is how long an edit starts again while others get in first.
const contentionLimit = time.Minute

// Options are the optional settings of [Open].
type Options struct {
	// Wait is how long an edit waits for every host to confirm it. Zero is ten
	// seconds or, in a fleet with a lease, until every lease has ended.
	Wait time.Duration
}

// A Backend is the [manage.Backend] of a store that may be in a fleet. It edits
// the fleet if the host has joined one, and otherwise the file. It decides that
// at each call, so a process that keeps it follows a [Join] or [Leave].
type Backend struct {
	path   string
	wait   time.Duration
	file   manage.Backend
	editor *shadow.Editor

	mu      sync.Mutex
	current *session
}

// A session is a Backend's connection for one version of the settings.
type session struct {
	*cluster
	settings settings
	latest   state // guarded by the Backend's mu
}

// Open returns the Backend of the store at path. It reads nothing yet.
func Open(path string, o Options) *Backend {
	return &Backend{path: path, wait: o.Wait, file: manage.File(path), editor: shadow.NewEditor(path)}
}

// Close ends the connection to etcd, if there is one.
func (b *Backend) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.disconnect()
	return nil
}

func (b *Backend) disconnect() {
	if b.current != nil {
		b.current.close()
		b.current = nil
	}
}

// connect fails with ErrNotJoined for an ordinary store. The settings decide
// that and not the store, which may be missing or an old copy.
func (b *Backend) connect() (*session, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	s, err := loadSettings(b.path)
	if err != nil {
		return nil, err
	}
	if b.current == nil || b.current.settings.Joined != s.Joined {
		b.disconnect()
		c, err := dial(s.Config)
		if err != nil {
			return nil, err
		}
		b.current = &session{cluster: c, settings: s}
	}
	return b.current, nil
}

// base returns the newest state that this host has. It only saves reading:
// nothing is decided on it unless the head's digest agrees.
func (b *Backend) base(s *session) state {
	file, _ := b.editor.Read() // a missing or bad file means a full read
	b.mu.Lock()
	defer b.mu.Unlock()
	return newer(s.latest, stateOf(file, s.settings.Fleet))
}

func (b *Backend) remember(s *session, latest state) {
	b.mu.Lock()
	defer b.mu.Unlock()
	s.latest = newer(latest, s.latest)
}

func (b *Backend) latest(ctx context.Context, s *session) (view, *shadow.Snapshot, error) {
	v, latest, err := s.cluster.latest(ctx, s.settings.Fleet, b.base(s))
	if err != nil {
		return v, nil, err
	}
	b.remember(s, latest)
	return v, latest.entries, nil
}

// Read returns the tokens as etcd has them now, however far the mirror lags.
func (b *Backend) Read(ctx context.Context) (*shadow.Snapshot, error) {
	s, err := b.connect()
	if errors.Is(err, ErrNotJoined) {
		return b.file.Read(ctx)
	}
	if err != nil {
		return nil, err
	}
	_, entries, err := b.latest(ctx, s)
	return entries, err
}

// Edit stores the change, and then waits until no host can answer as it did
// before. If it gives up on some, its error is a [*manage.UnconfirmedError].
// An edit that only adds tokens gives up after two seconds. One that changes
// nothing waits in full, since it may be the rerun of one that was not confirmed.
func (b *Backend) Edit(ctx context.Context, o manage.EditOptions, change func(*shadow.Draft) error) error {
	s, err := b.connect()
	if errors.Is(err, ErrNotJoined) {
		return b.file.Edit(ctx, o, change)
	}
	if err != nil {
		return err
	}
	began := time.Now()
	r, addOnly, err := b.store(ctx, s, change)
	for pause := 10 * time.Millisecond; errors.Is(err, errHeadMoved); pause = min(2*pause, time.Second/2) {
		if time.Since(began) > contentionLimit || sleep(ctx, rand.N(pause)) != nil {
			return fmt.Errorf("nothing was stored: %w; try again", err)
		}
		r, addOnly, err = b.store(ctx, s, change)
	}
	if err != nil {
		return err
	}
	if o.Stored != nil {
		o.Stored()
	}
	if addOnly && o.AddOnly {
		// A retired instance never acknowledges, and where nobody revokes it does no harm.
		r.instances = slices.DeleteFunc(r.instances, func(kv *mvccpb.KeyValue) bool { return decodeInstance(kv.Value).Retired })
	}
	return b.confirm(ctx, s, r, addOnly)
}

// store makes one attempt at an edit, on the current head.
func (b *Backend) store(ctx context.Context, s *session, change func(*shadow.Draft) error) (r receipt, addOnly bool, err error) {
	v, before, err := b.latest(ctx, s)
	if err != nil {
		return r, false, err
	}
	draft := before.Draft()
	if err := change(draft); err != nil {
		return r, false, err
	}
	after, err := draft.Snapshot()
	if err != nil {
		return r, false, err
	}
	changes := shadow.Changes(before, after)
	if len(changes) == 0 {
		r, err = s.receiptFor(ctx, v.head)
		return r, false, err
	}
	addOnly = !slices.ContainsFunc(changes, func(c shadow.Change) bool { return c.Old != nil })
	next, r, err := s.commit(ctx, v, before, changes)
	if err == nil {
		b.remember(s, next)
	}
	return r, addOnly, err
}

func (b *Backend) confirm(ctx context.Context, s *session, r receipt, addOnly bool) error {
	if hosts := s.await(ctx, r, s.settings.Host, b.wait, addOnly); len(hosts) > 0 {
		return &manage.UnconfirmedError{Hosts: hosts, AddOnly: addOnly}
	}
	return nil
}

// Wait waits for every host to confirm the current head, as an edit does.
func (b *Backend) Wait(ctx context.Context) error {
	s, err := b.connect()
	if err != nil {
		return err
	}
	v, err := s.observe(ctx, s.settings.Fleet, b.base(s))
	if err != nil {
		return err
	}
	r, err := s.receiptFor(ctx, v.head)
	if err != nil {
		return err
	}
	return b.confirm(ctx, s, r, false)
}
