package manage

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/tokend/tokend/shadow"
)

// maxIssuedSize bounds an entry that an issuer writes: its id and JSON, in bytes.
const maxIssuedSize = 4 << 10

// A Caller is a token that has just been verified.
type Caller struct {
	Entry   *shadow.Entry // as it was then
	Key     string        // the KEY of the secret that was presented; empty unless that is a generated token
	Address netip.Addr    // where the request came from, if known
}

// An Issuer edits tokens on behalf of one caller.
//
// It reaches the entries whose id has its prefix, that hold no scope outside its
// list, and that are neither issuers nor locked. Any other id gives
// [shadow.ErrNoSuchID]. Every method checks the caller again, against the very
// tokens that it reads or changes, and fails with [ErrRevoked] or [ErrForbidden].
type Issuer struct {
	m      *Manager
	caller Caller
}

// As returns the Manager restricted to what caller may do.
func (m *Manager) As(caller Caller) *Issuer { return &Issuer{m, caller} }

// Create adds a generated token. An empty id stands for the issuer's prefix
// and the new token's KEY.
func (i *Issuer) Create(ctx context.Context, id string, f Fields) (Result, error) {
	secret, err := hashedSecret(nil, Hashing{Scheme: SHA256})
	if err != nil {
		return Result{}, err
	}
	if err := f.check(secret); err != nil {
		return Result{}, err
	}
	return i.edit(ctx, EditOptions{AddOnly: true}, func(d *shadow.Draft, r *Result, reach reach) error {
		id := id
		if id == "" {
			id = reach.Prefix + secret.credential.Key
		}
		if err := checkNewID(id, secret); err != nil {
			return err
		}
		switch {
		case !strings.HasPrefix(id, reach.Prefix):
			return fmt.Errorf("%w: the id must start with %s", ErrForbidden, shadow.Quote(reach.Prefix))
		case shadow.IsPlaceholder(id):
			return fmt.Errorf("%w: clients send this id as a placeholder for a user name", ErrForbidden)
		}
		if err := reach.mayGive(f); err != nil {
			return err
		}
		if !d.Has(id) {
			if err := i.m.counts.checkRoom(d, i.caller.Entry.ID(), reach); err != nil {
				return err
			}
		}
		if err := create(id, secret, f)(d, r); err != nil {
			return err
		}
		return checkSize(r.Entry, nil)
	})
}

// Set changes the fields of a token.
func (i *Issuer) Set(ctx context.Context, id string, f Fields) (Result, error) {
	if err := f.check(nil); err != nil {
		return Result{}, err
	}
	return i.editOne(ctx, id, func(d *shadow.Draft, r *Result, reach reach) error {
		if err := reach.mayGive(f); err != nil {
			return err
		}
		before := d.Entry(id)
		err := setFields(d, r, before.Token(), f)
		if err != nil || f == (Fields{Disabled: f.Disabled}) { // the size limit must not block a revocation
			return err
		}
		return checkSize(r.Entry, before)
	})
}

// Rotate gives a token a new generated secret, as [Manager.Rotate] does.
func (i *Issuer) Rotate(ctx context.Context, id string, grace time.Duration) (Result, error) {
	c, err := rotate(RotateOptions{ID: id, Hashing: Hashing{Scheme: SHA256}, Grace: grace})
	if err != nil {
		return Result{}, err
	}
	return i.editOne(ctx, id, func(d *shadow.Draft, r *Result, _ reach) error { return c(d, r) })
}

// Delete removes a token.
func (i *Issuer) Delete(ctx context.Context, id string) (Result, error) {
	return i.editOne(ctx, id, func(d *shadow.Draft, r *Result, _ reach) error {
		r.Changed = []string{id}
		return d.Delete(id)
	})
}

// Get returns one entry.
func (i *Issuer) Get(ctx context.Context, id string) (*shadow.Entry, error) {
	s, reach, err := i.read(ctx)
	if err != nil {
		return nil, err
	}
	e := s.ByID(id)
	if !reach.includes(e, time.Now()) {
		return nil, shadow.NoSuchID(id)
	}
	return e, nil
}

// ListOptions choose one page of a list.
type ListOptions struct {
	Prefix string // only ids that start so
	After  string // only ids that sort after this one
	Limit  int    // at most this many; zero for all
}

// List returns entries in the order of their ids. If more follow, next is the
// After of the next page.
func (i *Issuer) List(ctx context.Context, o ListOptions) (entries []*shadow.Entry, next string, err error) {
	s, reach, err := i.read(ctx)
	if err != nil {
		return nil, "", err
	}
	now := time.Now()
	for e := range s.From(max(reach.Prefix, o.Prefix, o.After)) {
		switch {
		case !strings.HasPrefix(e.ID(), reach.Prefix) || !strings.HasPrefix(e.ID(), o.Prefix):
			return entries, "", nil
		case e.ID() == o.After || !reach.includes(e, now):
		case o.Limit > 0 && len(entries) == o.Limit:
			return entries, entries[o.Limit-1].ID(), nil
		default:
			entries = append(entries, e)
		}
	}
	return entries, "", nil
}

func (i *Issuer) read(ctx context.Context) (*shadow.Snapshot, reach, error) {
	s, err := i.m.backend.Read(ctx)
	if err != nil {
		return nil, reach{}, err
	}
	r, err := i.recheck(s.ByID)
	return s, r, err
}

type issuerChange func(*shadow.Draft, *Result, reach) error

func (i *Issuer) edit(ctx context.Context, o EditOptions, c issuerChange) (Result, error) {
	return i.m.edit(ctx, o, func(d *shadow.Draft, r *Result) error {
		reach, err := i.recheck(d.Entry)
		if err != nil {
			return err
		}
		return c(d, r, reach)
	})
}

// editOne runs c only if id is within reach.
func (i *Issuer) editOne(ctx context.Context, id string, c issuerChange) (Result, error) {
	return i.edit(ctx, EditOptions{}, func(d *shadow.Draft, r *Result, reach reach) error {
		if !reach.includes(d.Entry(id), time.Now()) {
			return shadow.NoSuchID(id)
		}
		return c(d, r, reach)
	})
}

// recheck returns the caller's reach as it is now. Its token may have been
// revoked, rotated or narrowed while the request waited.
func (i *Issuer) recheck(byID func(string) *shadow.Entry) (reach, error) {
	if i.caller.Entry == nil {
		return reach{}, ErrRevoked
	}
	e, now := byID(i.caller.Entry.ID()), time.Now()
	if e == nil || e.Disabled() || e.Expired(now) {
		return reach{}, ErrRevoked
	}
	presented, wasLive := i.caller.Entry.Credential(i.caller.Key, now)
	current, isLive := e.Credential(i.caller.Key, now)
	if !wasLive || !isLive || current.Hash != presented.Hash {
		return reach{}, ErrRevoked
	}
	issuer, isIssuer := e.Issuer()
	switch {
	case !e.AllowsAddress(i.caller.Address):
		return reach{}, fmt.Errorf("%w: this token cannot be used from this address", ErrForbidden)
	case !isIssuer:
		return reach{}, fmt.Errorf("%w: this token is no issuer", ErrForbidden)
	}
	return reach{issuer}, nil
}

// mayGive refuses fields that would take an entry out of reach.
func (r reach) mayGive(f Fields) error {
	if f.setsIssuer() || f.NoIssue {
		return fmt.Errorf("%w: an issuer cannot make or change an issuer", ErrForbidden)
	}
	if f.Scopes != nil {
		for _, scope := range *f.Scopes {
			if !slices.Contains(r.Scopes, scope) {
				return fmt.Errorf("%w: this issuer can give only the scopes %q", ErrForbidden, r.Scopes)
			}
		}
	}
	return nil
}

// checkSize lets an entry that an operator has made larger stay so, or shrink.
func checkSize(e, before *shadow.Entry) error {
	size := func(e *shadow.Entry) int { return len(e.ID()) + len(e.JSON()) }
	if size(e) > maxIssuedSize && (before == nil || size(e) > size(before)) {
		return invalid("entry", errors.New("the entry would be larger than 4 KiB; shorten its meta, comment or cidrs"))
	}
	return nil
}
