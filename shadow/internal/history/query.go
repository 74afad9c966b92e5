package history

import (
	"bytes"
	"errors"
	"fmt"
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
}

// Lines yields the lines that the filter chooses, oldest first. For a damaged line
// it yields a [*DamageError], and goes on. A missing file has no lines.
func (f File) Lines(filter Filter) iter.Seq2[Line, error] {
	actor, prefix, ids := quote(filter.Actor), quote(filter.Prefix), make(map[string]bool)
	for _, id := range filter.IDs {
		ids[string(quote(secret.RedactStored(id)))] = true
	}
	var secrets [][]byte
	for _, fingerprint := range FingerprintsOf(filter.Secret) {
		secrets = append(secrets, quote(fingerprint))
	}
	namesSecret := func(t Text) bool {
		began, ended := t.secrets()
		return slices.ContainsFunc(secrets, func(s []byte) bool { return bytes.Contains(began, s) || bytes.Contains(ended, s) })
	}
	chosen := func(t Text) bool {
		return !t.isCheckpoint() &&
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
	secrets map[string]*End // by fingerprint
	ids     map[string]*End // by quoted id, for its chosen secrets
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
	e := &Ends{secrets: make(map[string]*End), ids: make(map[string]*End)}
	e.Reader = Reader{Start: e.start, Visit: e.visit}
	return e
}

// Watch adds fingerprints to look for. It must come before the first read.
func (e *Ends) Watch(fingerprints ...string) {
	for _, fingerprint := range fingerprints {
		e.secrets[fingerprint] = new(End)
	}
}

// WatchID adds an id for [Ends.OfID].
func (e *Ends) WatchID(id string) { e.ids[string(quote(id))] = new(End) }

// Of returns the End of the first of these watched secrets that has ended.
func (e *Ends) Of(fingerprints ...string) (End, bool) {
	for _, fingerprint := range fingerprints {
		if end := e.secrets[fingerprint]; end.Number > 0 {
			return *end, true
		}
	}
	return End{}, false
}

// OfID returns the line by which a verb other than import last deleted or replaced
// a chosen secret of the id, unless an import has given the id a secret since.
func (e *Ends) OfID(id string) (End, bool) {
	end := e.ids[string(quote(id))]
	return *end, end.Number > 0
}

func (e *Ends) start() {
	for _, ends := range []map[string]*End{e.secrets, e.ids} {
		for _, end := range ends {
			*end = End{}
		}
	}
}

func (e *Ends) visit(n int, t Text) {
	began, _ := t.secrets()
	if len(began) > 0 { // a line begins at most one secret
		fingerprint := began[1 : len(began)-1]
		// The same salt need not be the same secret, unless it was revived.
		if end := e.secrets[string(fingerprint)]; end != nil && end.Number > 0 &&
			(!IsChosen(string(fingerprint)) || bytes.Contains(t, []byte(`revive":`))) {
			*end = End{}
		}
	}
	endsChosen := false
	for fingerprint := range t.Ended() {
		if end := e.secrets[string(fingerprint)]; end != nil {
			*end = End{n, bytes.Clone(t)}
		}
		endsChosen = endsChosen || bytes.HasPrefix(fingerprint, []byte(saltLabel))
	}
	if len(e.ids) == 0 {
		return
	}
	byImport := string(t.field(`verb":`)) == `"import"`
	if !endsChosen && !(byImport && len(began) > 0) {
		return
	}
	if end := e.ids[string(t.id())]; end != nil && byImport {
		*end = End{}
	} else if end != nil {
		*end = End{n, bytes.Clone(t)}
	}
}
