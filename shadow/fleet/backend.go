package fleet

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// contentionLimit is how long an edit waits for its turn, or starts again while others get in first.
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

	limits limits

	mu      sync.Mutex
	current session // its cluster is nil until the first call
	newest  state   // the newest that this Backend has read or stored
}

// Open returns the Backend of the store at path. It reads nothing yet.
func Open(path string, o Options) *Backend {
	b := &Backend{path: path, wait: o.Wait, file: manage.File(path), editor: shadow.NewEditor(path)}
	b.limits.paidAt = make(map[string]time.Time)
	return b
}

// Close ends the connection to etcd, if there is one.
func (b *Backend) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.disconnect()
	return nil
}

func (b *Backend) disconnect() {
	if b.current.cluster != nil {
		b.current.close()
	}
	b.current, b.newest = session{}, state{}
}

// connect fails with ErrNotJoined for an ordinary store. The settings decide
// that and not the store, which may be missing or an old copy.
func (b *Backend) connect() (session, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	s, err := loadSettings(b.path)
	if err != nil {
		return session{}, err
	}
	if b.current.cluster == nil || b.current.settings.Joined != s.Joined {
		b.disconnect()
		c, err := dial(s.Config)
		if err != nil {
			return session{}, err
		}
		b.current = session{c, s}
	}
	return b.current, nil
}

// base returns the newest state that this host has. It only saves reading:
// nothing is decided on it unless the head's digest agrees.
func (b *Backend) base(s session) state {
	file, _ := b.editor.Read() // a missing or bad file means a full read
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.current.cluster != s.cluster {
		return stateOf(file, s.settings.Fleet)
	}
	return newer(b.newest, stateOf(file, s.settings.Fleet))
}

func (b *Backend) remember(s session, latest state) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.current.cluster == s.cluster {
		b.newest = newer(latest, b.newest)
	}
}

func (b *Backend) latest(ctx context.Context, s session, extra ...clientv3.Op) (view, *shadow.Snapshot, error) {
	v, latest, err := s.latest(ctx, s.settings.Fleet, b.base(s), extra...)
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
	e := edit{backend: b, session: s, options: o, change: change, place: place{cluster: s.cluster}}
	r, err := e.store(ctx)
	if err != nil {
		return err
	}
	if o.Stored != nil {
		o.Stored()
	}
	if e.addOnly && o.AddOnly {
		// A retired instance never acknowledges, and where nobody revokes it does no harm.
		isRetired := func(kv *mvccpb.KeyValue) bool { return decodeInstance(kv.Value).Retired }
		r.instances = slices.DeleteFunc(r.instances, isRetired)
	}
	defer e.trimHistory(ctx)
	return b.confirm(ctx, s, r, e.addOnly)
}

// An edit is one call of [Backend.Edit] on a fleet, with what lasts from one attempt to the next.
type edit struct {
	backend *Backend
	session session
	options manage.EditOptions
	change  func(*shadow.Draft) error

	place    place
	deadline time.Time // for getting its turn
	lookedAt time.Time // when it last read the head and the queue
	staged   int       // bytes, by attempts that failed
	addOnly  bool      // the last attempt changed no entry that existed
}

// store makes attempts until one is not overtaken by another edit.
func (e *edit) store(ctx context.Context) (receipt, error) {
	defer e.place.leave(ctx)
	e.deadline = time.Now().Add(contentionLimit)
	for {
		r, err := e.attempt(ctx)
		if !errors.Is(err, errHeadMoved) {
			return r, err
		}
		if err := e.waitForTurn(ctx); err != nil {
			return r, err
		}
	}
}

func (e *edit) waitForTurn(ctx context.Context) error {
	ctx, cancel := context.WithDeadline(ctx, e.deadline)
	defer cancel()
	err := e.place.wait(ctx)
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("nothing was stored: %v; try again", errHeadMoved)
	}
	return err
}

// attempt makes the change to the current head, and tries to commit it.
func (e *edit) attempt(ctx context.Context) (receipt, error) {
	b, s := e.backend, e.session
	e.lookedAt = time.Now()
	v, before, err := b.latest(ctx, s, getAll(s.queue()))
	if err != nil {
		return receipt{}, err
	}
	instances, queue := v.extra[0], v.extra[1]
	a := b.limits.newAdmission(ctx, s.cluster, instances)
	changes, err := e.runChange(before, a)
	if err != nil {
		return receipt{}, err
	}
	e.addOnly = len(changes) > 0 && !slices.ContainsFunc(changes, func(c shadow.Change) bool { return c.Old != nil })
	if len(changes) == 0 && !e.hasLines() {
		return v.receipt(), nil
	}
	if e.place.revokes = a.revokes; len(e.place.ahead(queue)) > 0 {
		return receipt{}, errHeadMoved
	}
	if err := e.lookAgain(ctx, v); err != nil {
		return receipt{}, err
	}
	p, err := s.plan(v, before, changes)
	if err != nil {
		return receipt{}, err
	}
	p = e.withLines(p, a)
	if size := sizeOf(p.staged...); size > 0 {
		// Revocations and older releases can still get in first, and each try takes room in etcd.
		if e.staged > 2*size {
			return receipt{}, fmt.Errorf("nothing was stored: %v; edit fewer tokens at a time", errHeadMoved)
		}
		if err := a.admitStaged(size); err != nil {
			return receipt{}, err
		}
		if err := e.waitForTurn(ctx); err != nil {
			return receipt{}, err
		}
	}
	if err := e.lookAgain(ctx, v); err != nil {
		return receipt{}, err
	}
	r, staged, err := s.commit(ctx, p)
	if e.staged += staged; err == nil {
		a.charge(staged)
		b.remember(s, state{p.next.mirror(), p.after})
	}
	return r, err
}

// lookAgain ends a slow attempt early if it has lost already, or if it would
// overtake an edit that has taken a place meanwhile. It only saves work.
func (e *edit) lookAgain(ctx context.Context, v view) error {
	const slow = 10 * time.Millisecond // much longer than one more read takes
	if time.Since(e.lookedAt) < slow {
		return nil
	}
	now, err := e.session.observe(ctx, v.Fleet, state{}, getAll(e.session.queue()))
	if e.lookedAt = time.Now(); err == nil && (now.head != v.head || len(e.place.ahead(now.extra[0])) > 0) {
		return errHeadMoved
	}
	return err
}

// runChange returns what the caller's function changes, once a has admitted it.
func (e *edit) runChange(before *shadow.Snapshot, a *admission) ([]shadow.Change, error) {
	if record := e.options.Record; record != nil {
		record.Admit = a.admit // a Manager asks for each of the calls that share this edit
	}
	draft := before.Draft()
	if err := e.change(draft); err != nil {
		return nil, err
	}
	after, err := draft.Snapshot()
	if err != nil {
		return nil, err
	}
	changes := shadow.Changes(before, after)
	if e.options.Record == nil && len(changes) > 0 {
		err = a.admit("", changes)
	}
	return changes, err
}

func (b *Backend) confirm(ctx context.Context, s session, r receipt, addOnly bool) error {
	if hosts := s.await(ctx, r, b.wait, addOnly); len(hosts) > 0 {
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
	v, err := s.observe(ctx, s.settings.Fleet, b.base(s), getAll(s.hosts()))
	if err != nil {
		return err
	}
	return b.confirm(ctx, s, v.receipt(), false)
}
