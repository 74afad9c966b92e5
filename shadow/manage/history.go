package manage

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/history"
	"github.com/tokend/tokend/shadow/secret"
)

type (
	// A History is the record of a store's edits. Its method Lines reads it.
	History = history.File
	// A Line says what one edit did to one id.
	Line = history.Line
	// A Filter chooses lines of a History.
	Filter = history.Filter
	// A DamageError names a line of the history that is not as tokend wrote it.
	// Whatever depends on the history fails with it.
	DamageError = history.DamageError
)

// History returns the history, with every edit so far.
func (m *Manager) History(ctx context.Context) (History, error) { return m.backend.History(ctx) }

// Actor returns the name under which this process's edits are recorded, unless they are an issuer's.
func Actor() string {
	actor := "uid " + strconv.Itoa(os.Getuid())
	if user := os.Getenv("SUDO_USER"); user != "" {
		actor += ", SUDO_USER " + secret.Shorten(user)
	}
	return actor
}

// IssuerActor returns the name under which an issuer's edits are recorded.
func IssuerActor(id string) string { return history.IssuerActor + secret.RedactStored(id) }

// A Record goes with one edit to its [Backend]. The change fills it in, each time that it runs.
type Record struct {
	// Admit, if the Backend sets it, is asked about each call that shares the edit.
	// Its error fails that call alone. issuer is an id, or empty for an operator.
	Admit func(issuer string, changes []shadow.Change) error

	// Lines are for the history. The Backend stores them before the edit is visible.
	Lines []byte
	// Revocation reports that the edit only takes away. Nothing that is full may stop it.
	Revocation bool
	// Warning is set by the Backend if the edit is stored, but its history is not as it should be.
	Warning error

	addsSecret bool
}

// MayTrim reports whether the edit may take the time to trim a full history. Those
// that may not cannot fill it either, since there is only so much to take away.
func (r *Record) MayTrim() bool { return !r.Revocation || r.addsSecret }

// IsRevocation reports whether changes only take away. An issuer could rotate or
// narrow a token without end, so that counts only if an operator does it, for whom issuer is empty.
func IsRevocation(issuer string, changes []shadow.Change) bool {
	for _, c := range changes {
		if c.Old == nil || c.New == nil {
			// A kept prefix restricts the tokens under it, so it is the other way round.
			if added := c.Old == nil; added != (cmp.Or(c.Old, c.New).Kind() == shadow.KindPrefix) {
				return false
			}
			continue
		}
		old, next := c.Old.Token(), c.New.Token()
		takesAway := map[string]bool{
			"disabled": next.Disabled,
			"previous": len(next.Previous) == 0,
			"secret":   issuer == "" && len(next.Previous) == 0,
			"scopes":   issuer == "" && subset(next.Scopes, old.Scopes),
			"expires":  issuer == "" && isSooner(next.Expires, old.Expires),
			"issues":   next.Issues == nil,
		}
		if slices.ContainsFunc(c.Fields(), func(field string) bool { return !takesAway[field] }) {
			return false
		}
	}
	return true
}

// An attempt is one run of a batch's changes on a draft.
type attempt struct {
	ctx     context.Context
	backend Backend
	record  *Record

	history  *History        // nil until a change needs it
	requests map[string]Line // by key, for the calls so far
}

func (m *Manager) startAttempt(ctx context.Context, record *Record) *attempt {
	*record = Record{Admit: record.Admit, Revocation: true}
	return &attempt{ctx: ctx, backend: m.backend, record: record, requests: make(map[string]Line)}
}

// recordCall is the one place where lines are made.
func (at *attempt) recordCall(a action, request history.Request, changes []shadow.Change) {
	edit := Line{Time: time.Now().UTC().Truncate(time.Microsecond), Actor: Actor(), Verb: a.verb, Revive: a.revive}
	if a.issuer != "" {
		edit.Actor = IssuerActor(a.issuer)
	}
	for _, l := range history.Describe(edit, changes) {
		if len(l.Began) > 0 {
			at.record.addsSecret = true
		}
		if l.Request = request; request.Key != "" {
			at.requests[l.Request.Key] = l
		}
		at.record.Lines = l.Append(at.record.Lines)
	}
}

// maxReadInEdit is the most of the history that a change reads while other writers wait.
const maxReadInEdit = 1 << 20

// follow brings reader to the end of the history. It does not see the lines of this attempt.
func (at *attempt) follow(reader *history.Reader) error {
	if at.history == nil {
		h, err := at.backend.History(at.ctx)
		if err != nil {
			return err
		}
		at.history = &h
	}
	err := reader.Read(*at.history, maxReadInEdit)
	if errors.Is(err, history.ErrFarBehind) {
		return slowStep(func(context.Context) error { return reader.Read(*at.history, math.MaxInt64) })
	}
	return err
}

// editSecret is edit for a change that gives id a secret which the caller has
// supplied. It refuses a token that was ended, or that another entry has.
func (m *Manager) editSecret(ctx context.Context, a action, id string, text []byte, c change) (Result, error) {
	fingerprints := history.FingerprintsOf(text)
	if len(fingerprints) == 0 {
		return m.edit(ctx, a, c)
	}
	ends := history.NewEnds()
	ends.Watch(fingerprints...)
	return m.edit(ctx, a, func(d *shadow.Draft, r *Result) error {
		before := d.Entry(id)
		if err := c(d, r); err != nil || before != nil && before.Token().Current == r.Entry.Token().Current {
			return err
		}
		err := checkOneDigest(d.Base(), r.Entry.Token(), text)
		if err != nil || a.revive || history.HasLive(before, fingerprints...) {
			return err
		}
		inThisWrite := func(f string) bool { return bytes.Contains(r.attempt.record.Lines, []byte(f)) }
		if slices.ContainsFunc(fingerprints, inThisWrite) {
			return slowStep(func(context.Context) error { return nil }) // an earlier call of this write may end it
		}
		if err := r.attempt.follow(&ends.Reader); err != nil {
			return err
		}
		if end, ended := ends.Of(fingerprints...); ended {
			return fmt.Errorf("%w %v", ErrEnded, end)
		}
		return nil
	})
}
