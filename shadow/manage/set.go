package manage

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

// SetOptions describe a token as it is to be. What they leave out stays.
type SetOptions struct {
	ID     string
	Secret []byte // nil leaves the secret as it is
	// Hashing is for Secret. If the token has that secret already, it is hashed
	// again only if Hashing names another scheme or cost.
	Hashing  Hashing
	Grace    time.Duration // keep a secret that is replaced valid for this long
	EndGrace bool          // end every earlier secret now
	Revive   bool          // take a Secret that was revoked
	Fields
}

// Set makes a token as described. A second call changes and writes nothing.
// With a Secret it makes a missing token and a missing store.
func (m *Manager) Set(ctx context.Context, o SetOptions) (Result, error) {
	if err := secret.Check(o.Secret); err != nil && o.Secret != nil {
		return Result{}, invalid("secret", err)
	}
	var next *newSecret
	if o.Secret != nil {
		next = &newSecret{text: o.Secret, hashing: o.Hashing}
	}
	if o.Grace > 0 && o.EndGrace {
		return Result{}, invalid("grace", errors.New("a grace cannot both start and end"))
	}
	if err := cmp.Or(invalid("id", shadow.CheckID(o.ID)), checkGrace(o.Grace), o.Fields.check(next)); err != nil {
		return Result{}, err
	}
	a := action{verb: "set", create: next != nil, revive: o.Revive}
	return m.editSecret(ctx, a, o.ID, o.Secret, withoutStoredKeys(o.ID, func(d *shadow.Draft, r *Result) error {
		t, err := getKind(d, shadow.KindToken, o.ID)
		if next != nil && !d.Has(o.ID) {
			t, err = newToken(o.ID), checkNewID(o.ID, next)
		}
		if err == nil && next != nil {
			err = setSecret(&t, next, o.Grace)
		}
		if err != nil {
			return err
		}
		if o.EndGrace {
			t.Previous = nil
		}
		return explainGrace(t, setFields(d, r, t, o.Fields))
	}))
}

// setFields stores t with the fields that are set in f.
func setFields(d *shadow.Draft, r *Result, t shadow.Token, f Fields) error {
	if f.Owner != nil && *f.Owner != "" {
		if err := checkOwner(d, *f.Owner); err != nil {
			return err
		}
	}
	if err := f.applyTo(&t); err != nil {
		return err
	}
	return put(d, t, r)
}

// setSecret makes next the current secret. Hashing the same secret again ends no grace.
func setSecret(t *shadow.Token, next *newSecret, grace time.Duration) error {
	same, err := next.is(t.Current)
	if err != nil || same && next.hashing.describes(t.Current.Hash) {
		return err
	}
	credential, err := next.hashed()
	switch now := time.Now(); {
	case err != nil:
	case same || t.Current == shadow.Credential{}:
		t.Current = credential
	default:
		t.Rotate(credential, now, after(now, grace))
	}
	return err
}
