package shadow

import (
	"errors"
	"slices"
	"strings"
	"time"
)

var errTwoSecrets = errors.New("more than one of its live secrets is not a generated token")

// An Entry is one id of a snapshot. It never changes.
type Entry struct {
	id string
	// name and value are the JSON as it stood in the file. Writing them back
	// leaves an entry as it is, even one that could not be understood.
	name, value string
	fault       error

	// What a verdict needs is kept decoded; the rest stays in value.
	credentials []Credential // the current one first
	scopes      string       // joined by spaces
	expires     time.Time
	disabled    bool
}

func newEntry(t Token, name, value string, fault error) *Entry {
	return &Entry{
		id: t.ID, name: name, value: value, fault: fault,
		credentials: append([]Credential{t.Current}, t.Previous...),
		scopes:      strings.Join(t.Scopes, " "),
		expires:     t.Expires,
		disabled:    t.Disabled,
	}
}

// ID returns the entry's id.
func (e *Entry) ID() string { return e.id }

// Fault says why the entry is locked at now, or returns nil. A locked entry
// accepts no secret.
func (e *Entry) Fault(now time.Time) error {
	if e.fault != nil {
		return e.fault
	}
	// An id and a secret must lead to one hash, or a guess could cost five.
	others := 0
	for _, c := range e.credentials {
		if c.Key == "" && c.Live(now) {
			others++
		}
	}
	if others > 1 {
		return errTwoSecrets
	}
	return nil
}

// Disabled reports whether the token is switched off.
func (e *Entry) Disabled() bool { return e.disabled }

// Expires returns when the token expires, or the zero time for never.
func (e *Entry) Expires() time.Time { return e.expires }

// Expired reports whether the token has expired at now.
func (e *Entry) Expired(now time.Time) bool { return !e.expires.IsZero() && !now.Before(e.expires) }

// Scopes returns the token's scopes, separated by spaces.
func (e *Entry) Scopes() string { return e.scopes }

// HasScope reports whether the token holds exactly this scope.
func (e *Entry) HasScope(scope string) bool {
	for held := range strings.FieldsSeq(e.scopes) {
		if held == scope {
			return true
		}
	}
	return false
}

// Credential returns the live secret with the given KEY or, for an empty key,
// the live secret that is not a generated token. A locked entry has none.
func (e *Entry) Credential(key string, now time.Time) (Credential, bool) {
	i := slices.IndexFunc(e.credentials, func(c Credential) bool { return c.Key == key && c.Live(now) })
	if i < 0 || e.Fault(now) != nil {
		return Credential{}, false
	}
	return e.credentials[i], true
}

// Token returns a copy of the entry's content. Of a locked entry, it returns
// what could be understood.
func (e *Entry) Token() Token {
	t, _ := decodeToken(e.name, e.value) // the error is e.fault
	return t
}
