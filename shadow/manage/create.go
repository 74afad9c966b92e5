package manage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tokend/tokend/shadow"
)

// CreateOptions describe a new token.
type CreateOptions struct {
	ID      string
	Secret  []byte // nil to generate a token
	Hashing Hashing
	Revive  bool // take a Secret that was revoked
	Fields
}

// Create adds a token, and makes a missing store. It fails with [ErrExists] if
// the id is taken, and with [ErrEnded] for a token that was revoked.
func (m *Manager) Create(ctx context.Context, o CreateOptions) (Result, error) {
	secret, err := hashedSecret(o.Secret, o.Hashing)
	if err != nil {
		return Result{}, err
	}
	if err := cmp.Or(checkNewID(o.ID, secret), o.Fields.check(secret)); err != nil {
		return Result{}, err
	}
	a := action{verb: "create", create: true, addOnly: true, revive: o.Revive}
	return m.editSecret(ctx, a, o.ID, o.Secret, withoutStoredKeys(o.ID, create(o.ID, secret, o.Fields)))
}

func create(id string, secret *newSecret, f Fields) change {
	return func(d *shadow.Draft, r *Result) error {
		if d.Has(id) {
			return fmt.Errorf("%s %w", shadow.Quote(id), ErrExists)
		}
		t := newToken(id)
		t.Current, r.Secret = secret.credential, secret.generatedSecret()
		return setFields(d, r, t, f)
	}
}

func newToken(id string) shadow.Token {
	return shadow.Token{ID: id, Created: time.Now().UTC().Truncate(time.Second)}
}

// RotateOptions describe a token's new secret.
type RotateOptions struct {
	ID      string
	Secret  []byte // nil to generate a token
	Hashing Hashing
	// Grace keeps the old secret valid for this long, unless the token has
	// expired. Without it, every earlier secret ends now.
	Grace   time.Duration
	Expires *time.Time // nil leaves the expiry as it is
	Revive  bool       // take a Secret that was revoked
}

// Rotate gives a token a new secret. It fails with [ErrSameSecret] if the secret
// is not new, and with a [*GraceError] if the old one cannot stay valid.
func (m *Manager) Rotate(ctx context.Context, o RotateOptions) (Result, error) {
	c, err := rotate(o)
	if err != nil {
		return Result{}, err
	}
	return m.editSecret(ctx, action{verb: "rotate", revive: o.Revive}, o.ID, o.Secret, c)
}

func rotate(o RotateOptions) (change, error) {
	secret, err := hashedSecret(o.Secret, o.Hashing)
	if err = cmp.Or(err, checkGrace(o.Grace), Fields{Expires: o.Expires}.check(nil)); err != nil {
		return nil, err
	}
	return func(d *shadow.Draft, r *Result) error {
		t, err := getKind(d, shadow.KindToken, o.ID)
		if err != nil {
			return err
		}
		if same, err := secret.is(t.Current); same || err != nil {
			return cmp.Or(err, ErrSameSecret)
		}
		now := time.Now()
		t.Rotate(secret.credential, now, after(now, o.Grace))
		assign(&t.Expires, o.Expires)
		r.Secret = secret.generatedSecret()
		return explainGrace(t, put(d, t, r))
	}, nil
}

func checkGrace(grace time.Duration) error {
	if grace < 0 {
		return invalid("grace", errors.New("a grace cannot be negative"))
	}
	return nil
}

// explainGrace marks the error of a token that is refused for its earlier secrets.
func explainGrace(t shadow.Token, err error) error {
	if !errors.Is(err, shadow.ErrLocked) || len(t.Previous) == 0 {
		return err
	}
	return &GraceError{ID: t.ID, Overlap: t.Current.Key == "" && t.Previous[0].Key == "", Err: err}
}
