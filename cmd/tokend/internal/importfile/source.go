// Package importfile reads the files in which other systems keep their secrets.
//
// Each reader settles what the other system would make of the file: which of
// two lines for one name counts, and who is disabled. A line that does not
// follow the format is an error. A well-formed line whose secret tokend cannot
// verify is not: it is listed, for the caller to refuse or skip.
//
// Any line may hold a secret, so errors give its number and never its text.
package importfile

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/tokend/tokend/shadow"
)

// A Source is the content of one file.
type Source struct {
	Accounts    []Account // each id at most once
	Unsupported []Remark  // accounts that tokend cannot verify
	Repeated    []Remark  // lines that lose to another for the same name
	Unlisted    []Remark  // those of Accounts that are disabled for want of a section in user.cfg
}

// An Account is an id and its secret, which is either hashed or plaintext.
type Account struct {
	Place
	Hash      shadow.Hash
	Plaintext string
	Comment   string
	Expires   time.Time // zero for never
	Disabled  bool
}

// A Place says where an account stands in its file.
type Place struct {
	Line int    `json:"line,omitzero"` // zero in Proxmox's file, which is all one line
	ID   string `json:"id"`
}

// A Remark says why an account is not taken as it stands.
type Remark struct {
	Place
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

// A record is a well-formed line. With a fault, its account cannot be imported.
type record struct {
	Account
	fault error
}

func hashed(id, text string) record {
	hash, err := shadow.ParseHash(text)
	if err == nil && hash.TokenOnly() {
		err = errors.New("a $sha256$ hash cannot be used without its token's KEY")
	}
	return record{Account{Place: Place{ID: id}, Hash: hash}, err}
}

func plaintext(id, secret string) record {
	return record{Account{Place: Place{ID: id}, Plaintext: secret}, shadow.CheckSecret([]byte(secret))}
}

func (s *Source) add(r record) {
	if r.fault != nil {
		s.Unsupported = append(s.Unsupported, Remark{r.Place, r.fault.Error()})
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

func (f lineFormat) read(data []byte) (*Source, error) {
	var (
		source  Source
		records []record
		index   = make(map[string]int)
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
		if err := shadow.CheckID(r.ID); err != nil {
			// Other systems allow a colon in a name. Any other fault suggests damage.
			if shadow.CheckID(strings.ReplaceAll(r.ID, ":", "_")) != nil {
				return err
			}
			r.fault = err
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
		source.Repeated = append(source.Repeated, Remark{Place: r.Place})
		return err
	})
	if err != nil {
		return nil, err
	}
	for i, loser := range source.Repeated {
		source.Repeated[i].Reason = fmt.Sprintf("line %d has the same name, and counts instead", records[index[loser.ID]].Line)
	}
	// Only now, so that a line which cannot be verified still hides those that lose to it.
	for _, r := range records {
		source.add(r)
	}
	return &source, nil
}
