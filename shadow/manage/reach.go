package manage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/history"
	"github.com/tokend/tokend/shadow/secret"
)

// maxIssuedSize bounds an entry that an issuer writes: its id and JSON, in bytes.
const maxIssuedSize = 4 << 10

// A Caller is a token that has just been verified.
type Caller struct {
	Entry   *shadow.Entry // as it was then
	Key     string        // the KEY of the secret that was presented; empty unless that is a generated token
	Address netip.Addr    // where the request came from, if known
}

// A Reach is the part of the store that one issuer may read and change.
//
// It holds the owners whose id has the issuer's prefix. It also holds the tokens
// with that prefix, unless they have a scope outside the issuer's list, name an
// owner without the prefix, or are issuers. It holds no locked entry. Any other
// id gives [shadow.ErrNoSuchID].
//
// Every method checks the caller again, against the very entries that it reads or
// changes, and fails with [ErrRevoked] or [ErrForbidden].
type Reach struct {
	m       *Manager
	caller  Caller
	request history.Request // zero without an idempotency key
}

// As returns the Manager restricted to what caller may do.
func (m *Manager) As(caller Caller) *Reach { return &Reach{m: m, caller: caller} }

// Create adds a generated token. An empty id stands for the issuer's prefix
// and the new token's KEY.
func (i *Reach) Create(ctx context.Context, id string, f Fields) (Result, error) {
	next, err := hashedSecret(nil, Hashing{Scheme: SHA256})
	if err = cmp.Or(err, f.check(next)); err != nil {
		return Result{}, err
	}
	add := func(d *shadow.Draft, r *Result, may rights) error {
		id := cmp.Or(id, may.Prefix+next.credential.Key)
		if err := cmp.Or(checkNewID(id, next), i.mayAdd(d, id, may), may.give(d, f, "")); err != nil {
			return err
		}
		if err := create(id, next, f)(d, r); err != nil {
			return err
		}
		return checkSize(r.Entry, nil)
	}
	return i.edit(ctx, action{verb: "create", addOnly: true}, i.repeatable(next, add))
}

// CreateOwner adds an owner.
func (i *Reach) CreateOwner(ctx context.Context, id string, f Fields) (Result, error) {
	if err := checkNewOwner(id, f); err != nil {
		return Result{}, err
	}
	add := func(d *shadow.Draft, r *Result, may rights) error {
		if err := cmp.Or(i.mayAdd(d, id, may), may.controlOwner(d, id)); err != nil {
			return err
		}
		if err := setFields(d, r, newOwner(id), f); err != nil {
			return err
		}
		return checkSize(r.Entry, nil)
	}
	return i.edit(ctx, action{verb: "create", addOnly: true}, i.repeatable(nil, add))
}

func (i *Reach) mayAdd(d *shadow.Draft, id string, may rights) error {
	switch {
	case !strings.HasPrefix(id, may.Prefix):
		return fmt.Errorf("%w: the id must start with %s", ErrForbidden, secret.Quote(may.Prefix))
	case shadow.IsPlaceholder(id):
		return fmt.Errorf("%w: clients send this id as a placeholder for a user name", ErrForbidden)
	case d.Has(id):
		return fmt.Errorf("%s %w", secret.Quote(id), ErrExists)
	}
	return i.m.counts.checkRoom(d, may)
}

// Set changes the fields of a token or an owner.
func (i *Reach) Set(ctx context.Context, kind shadow.Kind, id string, f Fields) (Result, error) {
	err := f.check(nil)
	if kind == shadow.KindOwner {
		err = f.checkForOwner()
	}
	if err != nil {
		return Result{}, err
	}
	return i.edit(ctx, action{verb: "set"}, within(kind, id, func(d *shadow.Draft, r *Result, may rights) error {
		before := d.Entry(id)
		if err := may.give(d, f, before.Owner()); err != nil {
			return err
		}
		err := setFields(d, r, before.Token(), f)
		if err != nil || f == (Fields{Disabled: f.Disabled}) { // the size limit must not block a revocation
			return err
		}
		return checkSize(r.Entry, before)
	}))
}

// Rotate gives a token a new generated secret, as [Manager.Rotate] does. It fails
// with [ErrExpired] if the token has expired and expires is nil.
func (i *Reach) Rotate(ctx context.Context, id string, grace time.Duration, expires *time.Time) (Result, error) {
	o := RotateOptions{ID: id, Hashing: Hashing{Scheme: SHA256}, Grace: grace, Expires: expires}
	next, err := o.newSecret()
	if err != nil {
		return Result{}, err
	}
	replace := within(shadow.KindToken, id, func(d *shadow.Draft, r *Result, _ rights) error {
		if expires == nil && d.Entry(id).Expired(time.Now()) {
			return ErrExpired
		}
		return rotate(o, next)(d, r)
	})
	return i.edit(ctx, action{verb: "rotate"}, i.repeatable(next, replace))
}

// Delete removes a token, or an owner and its tokens as [Selection.WithTokens] does.
func (i *Reach) Delete(ctx context.Context, kind shadow.Kind, id string) (Result, error) {
	if kind == shadow.KindOwner {
		if disabled, err := i.Set(ctx, kind, id, Fields{Disabled: new(true)}); !disabled.Stored {
			return Result{}, err
		}
	}
	return i.edit(ctx, action{verb: "delete"}, within(kind, id, func(d *shadow.Draft, r *Result, _ rights) error {
		r.Changed = []string{id}
		return cmp.Or(d.Delete(id), settleTokens(d, r, true))
	}))
}

type issuerChange func(*shadow.Draft, *Result, rights) error

func (i *Reach) edit(ctx context.Context, a action, c issuerChange) (Result, error) {
	a.issuer = i.issuer()
	return i.m.edit(ctx, a, func(d *shadow.Draft, r *Result) error {
		may, err := i.recheck(d.Entry)
		if err != nil {
			return err
		}
		return c(d, r, may)
	})
}

func (i *Reach) issuer() string {
	if i.caller.Entry == nil {
		return "" // recheck refuses it
	}
	return i.caller.Entry.ID()
}

// within runs c only if the issuer may change the entry with that kind and id.
func within(kind shadow.Kind, id string, c issuerChange) issuerChange {
	return func(d *shadow.Draft, r *Result, may rights) error {
		if e := d.Entry(id); !may.reach(e, time.Now()) || e.Kind() != kind {
			return shadow.NoSuchID(id)
		}
		if kind == shadow.KindOwner {
			if err := may.controlOwner(d, id); err != nil {
				return err
			}
		}
		return c(d, r, may)
	}
}

// recheck returns the caller's rights as they are now. Its token may have been
// revoked, rotated or narrowed while the request waited.
func (i *Reach) recheck(byID func(string) *shadow.Entry) (rights, error) {
	if i.caller.Entry == nil {
		return rights{}, ErrRevoked
	}
	e, now := byID(i.caller.Entry.ID()), time.Now()
	if e == nil || e.Disabled() || e.Expired(now) {
		return rights{}, ErrRevoked
	}
	presented, wasLive := i.caller.Entry.Credential(i.caller.Key, now)
	current, isLive := e.Credential(i.caller.Key, now)
	if !wasLive || !isLive || current.Hash != presented.Hash {
		return rights{}, ErrRevoked
	}
	issuer, isIssuer := e.Issuer()
	switch {
	case !e.AllowsAddress(i.caller.Address):
		return rights{}, fmt.Errorf("%w: this token cannot be used from this address", ErrForbidden)
	case !isIssuer:
		return rights{}, fmt.Errorf("%w: this token is no issuer", ErrForbidden)
	}
	return rights{issuer}, nil
}

// checkSize lets an entry that an operator has made larger stay so, or shrink.
func checkSize(e, before *shadow.Entry) error {
	size := func(e *shadow.Entry) int { return len(e.ID()) + len(e.JSON()) }
	if size(e) > maxIssuedSize && (before == nil || size(e) > size(before)) {
		return invalid("entry", errors.New("the entry would be larger than 4 KiB; shorten its meta, comment or cidrs"))
	}
	return nil
}

// rights decide what an issuer may do.
type rights struct{ shadow.Issuer }

// reach reports whether e, which may be nil, is within reach.
func (may rights) reach(e *shadow.Entry, now time.Time) bool {
	return may.reachIfUnlocked(e) && e.Fault(now) == nil
}

func (may rights) reachIfUnlocked(e *shadow.Entry) bool {
	if e == nil || e.Kind() == shadow.KindPrefix || !strings.HasPrefix(e.ID(), may.Prefix) {
		return false
	}
	_, isIssuer := e.Issuer()
	return !isIssuer && may.giveOwner(e.Owner()) && may.giveScopes(strings.Fields(e.Scopes()))
}

func (may rights) giveOwner(id string) bool { return id == "" || strings.HasPrefix(id, may.Prefix) }

func (may rights) giveScopes(scopes []string) bool {
	return !slices.ContainsFunc(scopes, func(scope string) bool { return !slices.Contains(may.Scopes, scope) })
}

// give refuses fields that would take an entry out of reach. owner is the one that it has now.
func (may rights) give(d *shadow.Draft, f Fields, owner string) error {
	switch {
	case f.setsIssuer() || f.NoIssue:
		return fmt.Errorf("%w: an issuer cannot make or change an issuer", ErrForbidden)
	case f.Scopes != nil && !may.giveScopes(*f.Scopes):
		return fmt.Errorf("%w: this issuer can give only the scopes %q", ErrForbidden, may.Scopes)
	case f.Owner == nil || *f.Owner == "":
		return nil
	case !may.giveOwner(*f.Owner):
		return fmt.Errorf("%w: the owner's id must start with %s", ErrForbidden, secret.Quote(may.Prefix))
	case !may.reach(d.Entry(*f.Owner), time.Now()):
		return invalid("owner", ErrNoSuchOwner) // a locked one too, which must look like none
	case *f.Owner == owner:
		return nil
	}
	return may.controlOwner(d, *f.Owner)
}

// controlOwner refuses an owner that a token out of reach names. Through it, the
// issuer could lift that token's limits, revoke it, or spend its quota.
func (may rights) controlOwner(d *shadow.Draft, id string) error {
	now := time.Now()
	for _, e := range ownedBy(d, id) {
		if !may.reach(e, now) {
			return fmt.Errorf("%w: this owner has a token that is out of this issuer's reach", ErrForbidden)
		}
	}
	return nil
}
