package importfile

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

// secretColumns are the columns of which a row fills one.
var secretColumns = []string{"sha256", "sha512", "token", "plaintext", "hash"}

func csvColumns() []string {
	columns := slices.Concat([]string{"id"}, secretColumns, []string{"created"})
	for _, field := range manage.TextFields {
		columns = append(columns, field.Name)
	}
	return columns
}

// CSV reads a table of API keys whose header names its columns, as a database
// or a spreadsheet exports it.
func CSV(data []byte) (*Source, error) {
	var (
		source  Source
		records []record
		index   = make(map[string]int)
	)
	err := eachRow(data, csvColumns(), func(line int, cells row) error {
		if len(records)+len(source.Repeated) == maxAccounts {
			return errTooMany
		}
		r, err := parseRow(cells)
		if err != nil {
			return err
		}
		i, repeated := index[r.ID]
		if !repeated {
			r.Line, index[r.ID] = line, len(records)
			records = append(records, r)
			return nil
		}
		if r.Line = records[i].Line; !reflect.DeepEqual(r, records[i]) {
			return fmt.Errorf("line %d has the same id; give each key an id of its own", r.Line)
		}
		r.Line, r.ID = line, shortID(r.ID)
		source.Repeated = append(source.Repeated, r.remark(fmt.Sprint("it repeats line ", records[i].Line)))
		return nil
	})
	if err != nil {
		return nil, err
	}
	source.Warnings = similarOwners(records)
	for _, r := range records {
		source.add(r)
	}
	for i, remark := range source.Unsupported {
		source.Unsupported[i].ID = shortID(remark.ID)
	}
	return &source, nil
}

// similarOwners points out an owner that is spelled in two ways. It becomes two owners, each with its own limits.
func similarOwners(records []record) (remarks []manage.Remark) {
	first := make(map[string]*record)
	for i, r := range records {
		plain := strings.ToLower(strings.TrimRight(norm.NFKC.String(r.Owner), "."))
		if other := first[plain]; other == nil {
			first[plain] = &records[i]
		} else if other.Owner != r.Owner {
			r.ID = shortID(r.ID)
			remarks = append(remarks, r.remark(fmt.Sprintf(
				"its owner is spelled almost as on line %d, but counts as another", other.Line)))
		}
	}
	return remarks
}

// shortID cuts an id that is long enough to be a key in the wrong column.
func shortID(id string) string {
	if len(id) < secret.MinTokenLen {
		return id
	}
	return strings.ToValidUTF8(id[:8], "") + "…"
}

func parseRow(cells row) (record, error) {
	r, err := parseSecret(cells)
	if err != nil {
		return r, err
	}
	r.ID = cells["id"]
	switch {
	case strings.HasPrefix(r.ID, "#"):
		return r, errors.New("the row starts with #, but CSV has no comments; remove the row or the #")
	case roundedNumber.MatchString(r.ID):
		return r, fmt.Errorf("id: %w", errRounded)
	}
	if err := r.checkID(); err != nil {
		return r, err
	}
	if cell, filled := cells["created"]; filled {
		if r.Created, err = manage.ParseTime(cell); err != nil {
			return r, fmt.Errorf("created: %w", err)
		}
	}
	for _, field := range manage.TextFields {
		cell, filled := cells[field.Name]
		if !filled {
			continue
		}
		texts := []string{cell}
		if field.Kind == manage.List {
			texts = splitList(cell)
		}
		if err := r.set(field.Name, texts...); err != nil {
			return r, fmt.Errorf("%s: %w", field.Name, err)
		}
	}
	return r, nil
}

// parseSecret reads whichever of secretColumns is filled.
func parseSecret(cells row) (r record, err error) {
	filled := slices.DeleteFunc(slices.Clone(secretColumns), func(column string) bool { return cells[column] == "" })
	if len(filled) == 0 {
		return record{fault: errors.New("the row has no key, digest or hash")}, nil
	} else if len(filled) > 1 {
		return r, fmt.Errorf("fill only one of %s in a row", strings.Join(filled, " and "))
	}
	column, cell := filled[0], cells[filled[0]]
	switch {
	case column == "sha256", column == "sha512":
		r.Hash, err = parseDigest(column, cell)
	case column == "hash":
		r = parseHash(cell)
	case column == "token" && looksHashed(cell):
		// Whoever has seen the table could use each digest as a key.
		err = errors.New("this looks like a digest or a hash, and not like a key; " +
			"name the column sha256, sha512 or hash or, if clients do send this very text, plaintext")
	default:
		r, err = parseKey(cell)
	}
	if err != nil {
		return r, fmt.Errorf("%s: %w", column, err)
	}
	return r, nil
}
