// Package importfile reads the files in which other systems keep their secrets.
//
// Each reader interprets its file as the other system would: which of
// two lines for one name counts, and who is disabled. A line that does not
// follow the format is an error. A well-formed line whose secret tokend cannot
// verify is not: it is listed, for the caller to refuse or skip.
//
// Any line may hold a secret, so errors give its number and never its text.
package importfile

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

// A Source is the content of one file.
type Source struct {
	Accounts    []manage.Account // each id at most once
	Unsupported []manage.Remark  // accounts that tokend cannot verify
	ShutOut     []manage.Account // those of Unsupported that the file disables, locks or has let expire
	Repeated    []manage.Remark  // lines left out because another has the same name
	Warnings    []manage.Remark  // about those of Accounts that may not be what the user expects
}

// A record is a well-formed line. With a fault, its account cannot be imported.
type record struct {
	manage.Account
	fault error
}

// hashed makes a record of a secret that its client sends with an id.
func hashed(id, text string) record {
	hash, err := shadow.ParseHash(text)
	switch {
	case err != nil:
	case hash.TokenOnly():
		err = errors.New("a $sha256$ hash cannot be used without its token's KEY")
	case hash.Foreign():
		err = errors.New("a foreign token's digest can be imported only from CSV")
	}
	return record{manage.Account{Token: shadow.Token{ID: id, Disabled: isLocked(text)}, Hash: hash}, err}
}

// isLocked reports the marks that passwd -l and its like put before a hash, or in its place.
func isLocked(hash string) bool { return strings.HasPrefix(hash, "!") || strings.HasPrefix(hash, "*") }

func plaintext(id, text string) record {
	return record{manage.Account{Token: shadow.Token{ID: id}, Plaintext: text}, secret.Check([]byte(text))}
}

// checkID returns an error for a name that suggests a damaged file. A name that
// only tokend forbids becomes the record's fault.
func (r *record) checkID() error {
	if err := shadow.CheckID(r.ID); err != nil {
		if shadow.CheckID(strings.ReplaceAll(r.ID, ":", "_")) != nil {
			return err
		}
		r.fault = err // other systems allow a colon
	}
	return nil
}

// set parses one of the account's fields. It drops a list's repeated items, which would only take memory.
func (r *record) set(field string, texts ...string) error {
	seen := make(map[string]bool)
	return r.Parse(field, slices.DeleteFunc(texts, func(text string) (repeated bool) {
		repeated, seen[text] = seen[text], true
		return repeated
	})...)
}

func (r record) remark(reason string) manage.Remark {
	return manage.Remark{Line: r.Line, ID: secret.Redact(r.ID), Reason: reason}
}

func (s *Source) add(r record) {
	if r.fault != nil {
		s.Unsupported = append(s.Unsupported, r.remark(r.fault.Error()))
		if r.Disabled || !r.Expires.IsZero() && r.Expires.Before(time.Now()) {
			s.ShutOut = append(s.ShutOut, r.Account)
		}
		return
	}
	s.Accounts = append(s.Accounts, r.Account)
}

// A lineFormat has one account a line.
type lineFormat struct {
	commentMarks string
	parse        func(line string) (record, error)
	// replaces reports whether a later line for a name counts instead of an earlier one.
	replaces func(earlier, later record) (bool, error)
}

func firstCounts(_, _ record) (bool, error) { return false, nil }

func (f lineFormat) read(data []byte) (*Source, error) {
	var (
		source  Source
		records []record
		index   = make(map[string]int)
		counts  []int // for each of Repeated, the record that counts instead
	)
	err := eachLine(data, func(number int, line string) error {
		if strings.IndexByte(f.commentMarks, line[0]) >= 0 {
			return nil
		}
		if len(records)+len(source.Repeated) == maxAccounts {
			return errTooMany
		}
		r, err := f.parse(line)
		if err != nil {
			return err
		}
		r.Line = number
		if err := r.checkID(); err != nil {
			return err
		}

		i, repeated := index[r.ID]
		if !repeated {
			index[r.ID] = len(records)
			records = append(records, r)
			return nil
		}
		replaces, err := f.replaces(records[i], r)
		if replaces {
			records[i], r = r, records[i]
		}
		source.Repeated, counts = append(source.Repeated, r.remark("")), append(counts, i)
		return err
	})
	if err != nil {
		return nil, err
	}
	for i := range source.Repeated {
		source.Repeated[i].Reason = fmt.Sprintf("line %d has the same name, and counts instead",
			records[counts[i]].Line)
	}
	// Records are added last, so that a line which cannot be verified still overrides the others of its name.
	for _, r := range records {
		source.add(r)
	}
	return &source, nil
}
