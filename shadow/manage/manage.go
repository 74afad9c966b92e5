// Package manage creates, changes, revokes, imports and restores tokens. It holds the
// rules of every edit, for the tokend command, the management API and Go programs.
//
// Each call is all or nothing, and returns once its change and its lines of the
// history are stored. Secrets are never hashed under the flock, so slow work delays
// no revocation.
//
// A [Manager] is safe for concurrent use. Calls that overlap share one write,
// and one that fails does not fail the others.
package manage

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/history"
)

// maxAttempts bounds how often an edit starts again because another writer has
// replaced a secret that it had compared.
const maxAttempts = 10

// A Manager edits the tokens of one [Backend], without restriction.
// [Manager.As] restricts it to what one issuer may do.
type Manager struct {
	backend  Backend
	queue    queue
	counts   reachCounts
	requests requestIndex
}

// New returns a Manager that commits to backend.
func New(backend Backend) *Manager { return &Manager{backend: backend} }

// A Result says what an edit did.
type Result struct {
	// Stored reports that the store is as was asked. It is true without an error,
	// and also with an [*UnconfirmedError] or lockfile.ErrNotSynced: a new
	// token must then still reach its owner. If it is false, the Result is zero.
	Stored bool
	// Changed lists the ids that were added, changed or removed.
	Changed []string
	// Unchanged lists those that were as asked already.
	Unchanged []string
	// Disabled lists other entries that the edit would have unlocked, such as the
	// copy of a deleted one. It has disabled them, so that they accept nothing.
	Disabled []string
	// Left lists the prefixes that the edit has taken from issuers, if tokens are left under them.
	Left []LeftPrefix
	// Entry is the token or owner after Create, Rotate, Set or SetOwner. Owner is
	// the entry that it names as its owner, or nil.
	Entry, Owner *shadow.Entry
	// Secret is the token that Create or Rotate has generated. It is kept nowhere else.
	Secret []byte
	// Warning is about the history: a revocation is not recorded, or it cannot be trimmed.
	Warning error

	// These are set only while a change runs.
	attempt *attempt
	request history.Request // a change sets it to have it recorded
}

// A change makes one call's edit in a draft and fills in its Result. It runs
// under the flock, perhaps more than once, so it must be quick.
type change func(*shadow.Draft, *Result) error

// A slowStep is the error of a change that cannot go on until some slow work is
// done, such as hashing a secret or reading the whole history.
type slowStep func(context.Context) error

func (slowStep) Error() string { return "some slow work must be done first" }

// An action says how a call is committed and recorded.
type action struct {
	verb   string
	issuer string // the id of the issuer that calls, or empty for an operator

	create, addOnly bool    // as in EditOptions
	recover         *string // as in EditOptions
	alone           bool    // it shares no write, because it must find all earlier calls in the history
	revive          bool    // it may bring back secrets that have ended
	dryRun          bool
}

// edit commits a change, together with those of concurrent calls. It does the slow
// steps that the change asks for between attempts, while the flock is not held.
func (m *Manager) edit(ctx context.Context, a action, c change) (Result, error) {
	run := m.commit
	if a.dryRun {
		run = m.dryRun
	}
	for range maxAttempts {
		result, err := run(ctx, a, c)
		step, needed := errors.AsType[slowStep](err)
		if !needed {
			return result, err
		}
		if err := step(ctx); err != nil {
			return Result{}, err
		}
	}
	return Result{}, errContended
}

// dryRun runs a change on a draft that is thrown away.
func (m *Manager) dryRun(ctx context.Context, a action, c change) (Result, error) {
	s, err := m.backend.Read(ctx)
	switch missing := errors.Is(err, fs.ErrNotExist); {
	case a.create && missing, a.recover != nil && (missing || errors.Is(err, shadow.ErrBad)):
		s = new(shadow.Snapshot)
	case err != nil:
		return Result{}, err
	case s.Proxmox():
		return Result{}, shadow.ErrProxmox
	}
	d := s.Draft()
	result, err := m.startAttempt(ctx, new(Record)).apply(d, a, c)
	if err == nil {
		_, err = d.Snapshot()
	}
	return result, err
}

// apply runs c in a draft and records it, or undoes it if it fails.
func (at *attempt) apply(d *shadow.Draft, a action, c change) (Result, error) {
	r := Result{attempt: at}
	var changes []shadow.Change
	disabled, err := d.Try(func() error {
		if err := c(d, &r); err != nil {
			return err
		}
		if err := keepPrefixes(d, &r); err != nil {
			return err
		}
		if changes = d.Pending(); at.record.Admit != nil && len(changes) > 0 {
			return at.record.Admit(a.issuer, changes)
		}
		return nil
	})
	if err != nil {
		return Result{}, err
	}
	at.record.Revocation = at.record.Revocation && IsRevocation(a.issuer, changes)
	for _, id := range disabled {
		changes = append(changes, shadow.Change{ID: id, Old: d.Base().ByID(id), New: d.Entry(id)})
	}
	at.recordCall(a, r.request, changes)
	r.Disabled, r.attempt, r.request = disabled, nil, history.Request{}
	return r, nil
}

// get returns a token to change and put back.
func get(d *shadow.Draft, id string) (shadow.Token, error) {
	t, err := d.Get(id)
	if errors.Is(err, shadow.ErrLocked) {
		err = &LockedError{ID: id, Err: err}
	}
	return t, err
}

// put stores t, and records it in r.
func put(d *shadow.Draft, t shadow.Token, r *Result) error {
	changed, err := d.Put(t)
	r.record(t.ID, changed)
	r.Entry = d.Entry(t.ID)
	if t.Owner != "" {
		r.Owner = d.Entry(t.Owner)
	}
	return err
}

func (r *Result) record(id string, changed bool) {
	if changed {
		r.Changed = append(r.Changed, id)
	} else {
		r.Unchanged = append(r.Unchanged, id)
	}
}

// An edit can also fail with [shadow.ErrNoSuchID], with [shadow.ErrLocked]
// if it would lock an entry, and with the errors of its [Backend].
var (
	// ErrExists reports a new id that is in the store.
	ErrExists = errors.New("exists already")
	// ErrSameSecret reports a rotation to the secret that the token has.
	ErrSameSecret = errors.New("that is the token's current secret, so rotating to it would revoke nothing")
	// ErrEnded reports a generated or foreign token whose end is in the history.
	ErrEnded = errors.New("that token was revoked")
	// ErrOlderHost reports an edit that needs a field which some host of the fleet does not know.
	ErrOlderHost = errors.New("a host of the fleet runs an older tokend")
	// ErrRevoked reports an issuer whose own secret is no longer accepted.
	ErrRevoked = errors.New("the issuer's token is no longer valid")
	// ErrForbidden reports something that an issuer may not do.
	ErrForbidden = errors.New("not allowed")

	errContended = errors.New("other writers keep changing the same secrets; try again")
)

// An InvalidError reports a value that cannot be stored. It never quotes the value.
type InvalidError struct {
	Field string // as the store names it, such as "id" or "scopes"; or "secret", "scheme", "grace" or "entry"
	Err   error
}

func (e *InvalidError) Error() string { return e.Err.Error() }
func (e *InvalidError) Unwrap() error { return e.Err }

// invalid passes nil on.
func invalid(field string, err error) error {
	if err == nil {
		return nil
	}
	return &InvalidError{field, err}
}

// A LockedError reports a locked entry that an edit needed to understand.
// It matches [shadow.ErrLocked].
type LockedError struct {
	ID  string
	Err error
}

func (e *LockedError) Error() string { return e.Err.Error() }
func (e *LockedError) Unwrap() error { return e.Err }

// A GraceError reports a new secret that is refused because of the earlier ones
// that would stay valid. It matches [shadow.ErrLocked].
type GraceError struct {
	ID string
	// Overlap means that neither the new secret nor the one before it is a
	// generated token. Otherwise, older secrets are in the way.
	Overlap bool
	Err     error
}

func (e *GraceError) Error() string { return e.Err.Error() }
func (e *GraceError) Unwrap() error { return e.Err }

// A BudgetError reports an issuer that must wait before it edits a fleet again.
type BudgetError struct{ RetryAfter time.Duration }

func (*BudgetError) Error() string {
	return "this issuer has written too much to the fleet in the last hour"
}
