// Package manage creates, changes, revokes and imports tokens. It holds the
// rules of every edit, for the tokend command, the management API and Go programs.
//
// Each call is all or nothing, and returns once its change is stored. Secrets
// are never hashed under the file lock, so slow work delays no revocation.
//
// A [Manager] is safe for concurrent use. Calls that overlap share one write,
// and one that fails does not fail the others.
package manage

import (
	"context"
	"errors"

	"github.com/tokend/tokend/shadow"
)

// maxAttempts bounds how often an edit starts again because another writer has
// replaced a secret that it had compared.
const maxAttempts = 10

// A Manager edits the tokens of one [Backend], without restriction.
// [Manager.As] restricts it to what one issuer may do.
type Manager struct {
	backend Backend
	queue   queue
	counts  reachCounts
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
}

// A change makes one call's edit in a draft and fills in its Result. It runs
// under the file lock, perhaps more than once, so it must be quick.
type change func(*shadow.Draft, *Result) error

// needsHashing is the error of a change that cannot go on until a secret is hashed.
type needsHashing func(context.Context) error

func (needsHashing) Error() string { return "a secret must be hashed first" }

// edit commits a change, together with those of concurrent calls.
func (m *Manager) edit(ctx context.Context, o EditOptions, c change) (Result, error) {
	return withHashing(ctx, func() (Result, error) { return m.commit(ctx, o, c) })
}

// withHashing repeats an attempt until it needs no more hashing, and does that
// hashing in between, while no lock is held.
func withHashing(ctx context.Context, attempt func() (Result, error)) (Result, error) {
	for range maxAttempts {
		result, err := attempt()
		hash, needed := errors.AsType[needsHashing](err)
		if !needed {
			return result, err
		}
		if err := hash(ctx); err != nil {
			return Result{}, err
		}
	}
	return Result{}, errContended
}

// apply runs c in a draft, and undoes it if it fails.
func (c change) apply(d *shadow.Draft) (Result, error) {
	var r Result
	disabled, err := d.Try(func() error {
		if err := c(d, &r); err != nil {
			return err
		}
		return keepPrefixes(d, &r)
	})
	if err != nil {
		return Result{}, err
	}
	r.Disabled = disabled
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
