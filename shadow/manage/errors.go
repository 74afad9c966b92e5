package manage

import (
	"errors"
)

// An edit can also fail with [shadow.ErrNoSuchID], with [shadow.ErrLocked]
// if it would lock an entry, and with the errors of its [Backend].
var (
	// ErrExists reports a new id that is in the store.
	ErrExists = errors.New("exists already")
	// ErrSameSecret reports a rotation to the secret that the token has.
	ErrSameSecret = errors.New("that is the token's current secret, so rotating to it would revoke nothing")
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
