package history

import (
	"bytes"
	"errors"
	"fmt"
	"hash/maphash"
	"io/fs"
	"iter"
	"slices"
	"time"

	"github.com/tokend/tokend/shadow/secret"
)

// A Filter chooses lines. The zero Filter chooses all.
type Filter struct {
	IDs     []string
	Prefix  string // of the id
	Actor   string
	Since   time.Time
	Removed bool   // only lines that removed their id
	Secret  []byte // only lines that began or ended this generated or foreign token
	Lost    bool   // whatever else is set, also the lines that stand for lost ones of any id
}

// Lines yields the lines that the filter chooses, oldest first. For a damaged line
// it yields a [*DamageError], and goes on. A missing file has no lines.
func (f File) Lines(filter Filter) iter.Seq2[Line, error] {
	actor, prefix, ids := quote(filter.Actor), quote(filter.Prefix), make(map[string]bool)
	var inEach []byte // a text that each chosen line has, and that is quicker to find than its id
	for _, id := range filter.IDs {
		quoted := quote(secret.RedactStored(id))
		if ids[string(quoted)] = true; len(filter.IDs) == 1 {
			inEach = quoted[1:]
		}
	}
	var secrets [][]byte
	for _, fingerprint := range FingerprintsOf(filter.Secret) {
		secrets = append(secrets, quote(fingerprint))
	}
	namesSecret := func(t Text) bool {
		began, ended := t.secrets()
		return slices.ContainsFunc(secrets, func(s []byte) bool {
			return bytes.Contains(began, s) || bytes.Contains(ended, s)
		})
	}
	chosen := func(t Text) bool {
		return bytes.Contains(t, inEach) && !t.isCheckpoint() &&
			(len(ids) == 0 || ids[string(t.id())]) &&
			(filter.Actor == "" || bytes.Equal(t.Actor(), actor)) &&
			(!filter.Removed || string(t.field(`change":`)) == `"`+Removed+`"`) &&
			(filter.Prefix == "" || bytes.HasPrefix(t.id(), prefix[:len(prefix)-1])) &&
			(filter.Secret == nil || namesSecret(t))
	}
	return func(yield func(Line, error) bool) {
		file, size, err := f.open()
		more := true
		if err == nil {
			defer file.Close()
			var c cursor
			err = c.scan(file, size, func(t Text, intact bool) bool {
				if !intact {
					more = yield(Line{}, &DamageError{f.Path(), c.line + 1})
				} else if filter.Lost && string(t) == lostText {
					more = yield(Line{Verb: Lost}, nil)
				} else if chosen(t) {
					l := t.Decode()
					more = l.Time.Before(filter.Since) || yield(l, nil)
				}
				return more
			})
		}
		if more && err != nil && !errors.Is(err, fs.ErrNotExist) {
			yield(Line{}, fmt.Errorf("cannot read the history: %w", err))
		}
	}
}

// Ends finds out which of some secrets have ended. Its Reader fills it in.
type Ends struct {
	Reader
	// watched has a bit set for the hash of each fingerprint and quoted id. With many of
	// them, asking a map about every line would take longer than reading the file.
	watched [1 << 16]uint64
	secrets map[string]End // by fingerprint
	ids     map[string]End // by quoted id, for its chosen secrets
	// disabled has the quoted ids that are disabled and not removed, with the line that last said so.
	disabled map[string]End
}

// An End is the line that ended a secret. The zero End stands for none.
type End struct {
	Number int
	Text   Text
}

// String says when and by whom, to follow "it was revoked".
func (e End) String() string { return e.Text.Decode().WhenAndWho() }

// WhenAndWho returns words such as `at 2030-01-31T12:00:00Z by uid 0 (delete "ci")`.
func (l Line) WhenAndWho() string {
	return fmt.Sprintf("at %s by %s (%s %s)", l.Time.Format(time.RFC3339), l.Actor, l.Verb, secret.Quote(l.ID))
}

// Ends reports whether the line ended this generated or foreign token.
func (l Line) Ends(text []byte) bool {
	return slices.ContainsFunc(FingerprintsOf(text), func(f string) bool { return slices.Contains(l.Ended, f) })
}

// NewEnds returns Ends that watch nothing yet.
func NewEnds() *Ends {
	e := new(Ends)
	e.Start = func() { e.secrets, e.ids, e.disabled = map[string]End{}, map[string]End{}, map[string]End{} }
	e.Visit = e.visit
	return e
}

// Watch adds fingerprints to look for. It must come before the first read.
func (e *Ends) Watch(fingerprints ...string) {
	for _, fingerprint := range fingerprints {
		word, bit := e.place([]byte(fingerprint))
		*word |= bit
	}
}

// WatchID adds an id for [Ends.OfID] and [Ends.LeftDisabled].
func (e *Ends) WatchID(id string) { e.Watch(string(quote(id))) }

func (e *Ends) place(name []byte) (word *uint64, bit uint64) {
	hash := maphash.Bytes(seed, name)
	return &e.watched[hash/64%uint64(len(e.watched))], 1 << (hash % 64)
}

// mayWatch is true for every name that is watched, and for a few others.
func (e *Ends) mayWatch(name []byte) bool {
	word, bit := e.place(name)
	return *word&bit != 0
}

// Of returns the End of the first of these watched secrets that has ended.
func (e *Ends) Of(fingerprints ...string) (End, bool) {
	for _, fingerprint := range fingerprints {
		if end, ended := e.secrets[fingerprint]; ended {
			return end, true
		}
	}
	return End{}, false
}

// OfID returns the line by which a verb other than import last deleted or replaced
// a chosen secret of a watched id, unless an import has given the id a secret since.
func (e *Ends) OfID(id string) (End, bool) {
	end, ended := e.ids[string(quote(id))]
	return end, ended
}

// LeftDisabled returns the latest line of a watched id, if that left its entry disabled.
func (e *Ends) LeftDisabled(id string) (End, bool) {
	end, disabled := e.disabled[string(quote(id))]
	return end, disabled
}

func (e *Ends) visit(n int, t Text) {
	// "disabled" is in each line about a disabled entry, and in the one that enables it.
	// Its end is quicker to search for.
	if bytes.Contains(t, []byte(`bled"`)) && e.mayWatch(t.id()) {
		if l := t.Decode(); l.Disabled && l.Change != Removed {
			e.disabled[string(t.id())] = End{n, bytes.Clone(t)}
		} else {
			delete(e.disabled, string(t.id()))
		}
	}
	began, ended := t.secrets()
	if began = bytes.Trim(began, `"`); len(began) > 0 && e.mayWatch(began) { // a line begins at most one secret
		if end, ended := e.secrets[string(began)]; ended && undoes(t.Decode(), end) {
			delete(e.secrets, string(began))
		}
	}
	endsChosen := false
	for fingerprint := range unquoted(ended) {
		if e.mayWatch(fingerprint) {
			e.secrets[string(fingerprint)] = End{n, bytes.Clone(t)}
		}
		endsChosen = endsChosen || bytes.HasPrefix(fingerprint, []byte(saltLabel))
	}
	if !endsChosen && (len(began) == 0 || len(e.ids) == 0) || !e.mayWatch(t.id()) {
		return
	}
	if string(t.field(`verb":`)) == `"import"` {
		delete(e.ids, string(t.id()))
	} else if endsChosen {
		e.ids[string(t.id())] = End{n, bytes.Clone(t)}
	}
}

// undoes reports whether a line that begins an ended secret has brought it back. The same
// salt need not be the same secret, and a join appends lines that may be older than the end.
func undoes(l Line, end End) bool {
	return l.Revive || !IsChosen(l.Began[0]) && l.Time.After(end.Text.Decode().Time)
}
