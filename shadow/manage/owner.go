package manage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

var (
	// ErrNoSuchOwner reports an owner, given to a token, that is not in the store.
	ErrNoSuchOwner = errors.New("no such owner")
	// ErrHasTokens reports an owner that would be deleted without its tokens.
	ErrHasTokens = errors.New("still has tokens")
	// ErrExpired reports an issuer's rotation of a token that would stay expired.
	ErrExpired = errors.New(`the token has expired, so a new secret would not work; give "expires" too`)
)

// SetOwner makes an owner, and a missing store, or changes the fields of one that
// exists. A second call changes and writes nothing.
func (m *Manager) SetOwner(ctx context.Context, id string, f Fields) (Result, error) {
	if err := checkNewOwner(id, f); err != nil {
		return Result{}, err
	}
	a := action{verb: "owner set", create: true}
	return m.edit(ctx, a, withoutStoredKeys(id, func(d *shadow.Draft, r *Result) (err error) {
		owner := newOwner(id)
		if d.Has(id) {
			if owner, err = getKind(d, shadow.KindOwner, id); err != nil {
				return err
			}
		}
		return setFields(d, r, owner, f)
	}))
}

func newOwner(id string) shadow.Token {
	owner := newToken(id)
	owner.Kind = shadow.KindOwner
	return owner
}

func checkNewOwner(id string, f Fields) error {
	return cmp.Or(invalid("id", shadow.CheckOwnerID(id)), checkNewID(id, nil), f.checkForOwner())
}

func (f Fields) checkForOwner() error {
	if f.Scopes != nil || f.Owner != nil || f.setsIssuer() || f.NoIssue {
		return invalid("entry", errors.New("an owner has no scopes and no owner, and is no issuer"))
	}
	return f.check(nil)
}

// getKind is get for an edit that suits only tokens, or only owners.
func getKind(d *shadow.Draft, kind shadow.Kind, id string) (shadow.Token, error) {
	names := [...]string{shadow.KindToken: "a token", shadow.KindOwner: "an owner", shadow.KindPrefix: "a kept prefix"}
	t, err := get(d, id)
	if err == nil && t.Kind != kind {
		err = invalid("kind", fmt.Errorf("%s is %s, not %s", secret.Quote(id), names[t.Kind], names[kind]))
	}
	return t, err
}

// checkOwner refuses an id that no token can be given as its owner.
func checkOwner(d *shadow.Draft, id string) error {
	if e := d.Entry(id); e == nil || e.Kind() != shadow.KindOwner {
		return invalid("owner", ErrNoSuchOwner)
	}
	_, err := get(d, id)
	return err
}

// ownedBy returns the entries that name an owner. It is cheaper than a snapshot of the draft.
func ownedBy(d *shadow.Draft, owner string) (entries []*shadow.Entry) {
	ids := d.Edited()
	for e := range d.Base().OwnedBy(owner) {
		ids = append(ids, e.ID())
	}
	for _, id := range sortedSet(ids) {
		if e := d.Entry(id); e != nil && e.Owner() == owner {
			entries = append(entries, e)
		}
	}
	return entries
}

// disableOwner is the first step of deleting an owner with its tokens. It is a
// small edit, so it ends their use even where there is no room for the large one.
func disableOwner(d *shadow.Draft, id string) (changed bool, err error) {
	if e := d.Entry(id); e.Kind() != shadow.KindOwner || e.Fault(time.Now()) != nil {
		return false, nil // the tokens of a locked owner accept nothing already
	}
	return d.Disable(id)
}

// settleTokens follows the deletion of owners. It deletes the tokens that they
// still have, or else fails with [ErrHasTokens].
func settleTokens(d *shadow.Draft, r *Result, remove bool) error {
	owners := slices.DeleteFunc(d.Pending(), func(c shadow.Change) bool { return c.Old.Kind() != shadow.KindOwner })
	if len(owners) == 0 {
		return nil
	}
	s, err := d.Snapshot()
	if err != nil {
		return err
	}
	for _, owner := range owners {
		for e := range s.OwnedBy(owner.ID) {
			if !remove {
				return invalid("owner", fmt.Errorf("%s %w", secret.Quote(owner.ID), ErrHasTokens))
			}
			if err := d.Delete(e.ID()); err != nil {
				return err
			}
			r.record(e.ID(), true)
		}
	}
	return nil
}
