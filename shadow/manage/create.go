package manage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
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
	next, err := hashedSecret(o.Secret, o.Hashing)
	if err != nil {
		return Result{}, err
	}
	if err := cmp.Or(checkNewID(o.ID, next), o.Fields.check(next)); err != nil {
		return Result{}, err
	}
	a := action{verb: "create", create: true, addOnly: true, revive: o.Revive}
	return m.editSecret(ctx, a, o.ID, o.Secret, withoutStoredKeys(o.ID, create(o.ID, next, o.Fields)))
}

func create(id string, next *newSecret, f Fields) change {
	return func(d *shadow.Draft, r *Result) error {
		if d.Has(id) {
			return fmt.Errorf("%s %w", secret.Quote(id), ErrExists)
		}
		t := newToken(id)
		t.Current, r.Secret = next.credential, next.generatedSecret()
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
	next, err := o.newSecret()
	if err != nil {
		return Result{}, err
	}
	return m.editSecret(ctx, action{verb: "rotate", revive: o.Revive}, o.ID, o.Secret, rotate(o, next))
}

// newSecret checks the options, and hashes their secret.
func (o RotateOptions) newSecret() (*newSecret, error) {
	next, err := hashedSecret(o.Secret, o.Hashing)
	return next, cmp.Or(err, checkGrace(o.Grace), Fields{Expires: o.Expires}.check(nil))
}

func rotate(o RotateOptions, next *newSecret) change {
	return func(d *shadow.Draft, r *Result) error {
		t, err := getKind(d, shadow.KindToken, o.ID)
		if err != nil {
			return err
		}
		if same, err := next.is(t.Current); same || err != nil {
			return cmp.Or(err, ErrSameSecret)
		}
		now := time.Now()
		t.Rotate(next.credential, now, after(now, o.Grace))
		assign(&t.Expires, o.Expires)
		r.Secret = next.generatedSecret()
		return explainGrace(t, put(d, t, r))
	}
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
