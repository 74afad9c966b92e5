package manage

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/tokend/tokend/shadow"
)

// An Account is an id of another system, and its secret: either Hash or Plaintext.
type Account struct {
	// Token has the id and the fields. Its secrets and Issues are not used.
	shadow.Token
	Line      int // in the file that it comes from, for messages; zero if there is none
	Hash      shadow.Hash
	Plaintext string
	// Foreign says that Plaintext is sent without an id. It is then stored as a
	// foreign token or, if it is a generated token, with sha256.
	Foreign bool
}

// Parse sets a field as [Fields.Parse] does. It takes no duration, which would move on each import.
func (a *Account) Parse(name string, texts ...string) error {
	var f Fields
	err := f.Parse(name, time.Time{}, texts...)
	if err == nil {
		f.assign(&a.Token)
	}
	return err
}

// A Remark says why an account is not taken as it stands.
type Remark struct {
	Line   int    `json:"line,omitzero"`
	ID     string `json:"id"`
	Reason string `json:"reason"`
}

// String is safe to show on a terminal.
func (r Remark) String() string {
	text := shadow.Quote(r.ID) + ": " + r.Reason
	if r.Line > 0 {
		return fmt.Sprintf("line %d: %s", r.Line, text)
	}
	return text
}

func (a *Account) remark(reason string) Remark { return Remark{a.Line, a.ID, reason} }

// refuse names the account by its line, or else by its id unless that is the fault.
func (a *Account) refuse(err error) error {
	if a.Line > 0 {
		return fmt.Errorf("line %d: %w", a.Line, err)
	}
	if e, ok := errors.AsType[*InvalidError](err); ok && e.Field == "id" {
		return err
	}
	return fmt.Errorf("%s: %w", shadow.Quote(a.ID), err)
}

// secret checks the account, and returns its secret. Only argon2id is left to do.
func (a *Account) secret(cost shadow.Cost) (*newSecret, error) {
	s := &newSecret{text: []byte(a.Plaintext), hashing: Hashing{Cost: cost}}
	var err error
	switch {
	case (a.Plaintext == "") == (a.Hash == shadow.Hash{}):
		err = invalid("secret", errors.New("an account needs either a hash or a plaintext secret"))
	case a.Plaintext == "":
		s.text, s.credential.Hash = nil, a.Hash
	case !a.Foreign:
		err = invalid("secret", shadow.CheckSecret(s.text))
	case shadow.TokenShaped(s.text):
		s.hashing.Scheme = SHA256
		err = s.hash()
	default:
		s.hashing.Scheme = Foreign
		err = s.hash()
	}
	if err = cmp.Or(err, checkNewID(a.ID, s), checkValues(a.Token, s)); err != nil {
		return nil, a.refuse(err)
	}
	if s.hashing.Scheme == Foreign {
		s.text = nil // the same text under another scheme would still need its id, so it is another secret
	}
	return s, nil
}

// restrict gives t those of the account's restrictions that it lacks, and
// reports whether there were any. It never lifts one.
func (a *Account) restrict(t *shadow.Token) (changed bool) {
	if a.Disabled && !t.Disabled {
		t.Disabled, changed = true, true
	}
	if !a.Expires.IsZero() && (t.Expires.IsZero() || a.Expires.Before(t.Expires)) {
		t.Expires, changed = a.Expires, true
	}
	if !a.Rate.IsZero() && t.Rate.IsZero() {
		t.Rate, changed = a.Rate, true
	}
	if len(a.CIDRs) > 0 && len(t.CIDRs) == 0 {
		t.CIDRs, changed = a.CIDRs, true
	}
	return changed
}

// hasOtherLimits reports whether the account and t both have a rate, or both
// have address ranges, and these differ.
func (a *Account) hasOtherLimits(t shadow.Token) bool {
	return !a.Rate.IsZero() && !t.Rate.IsZero() && a.Rate != t.Rate ||
		len(a.CIDRs) > 0 && len(t.CIDRs) > 0 && !(subset(a.CIDRs, t.CIDRs) && subset(t.CIDRs, a.CIDRs))
}

func subset[T comparable](part, whole []T) bool {
	missing := make(map[T]bool, len(part))
	for _, v := range part {
		missing[v] = true
	}
	for _, v := range whole {
		delete(missing, v)
	}
	return len(missing) == 0
}
