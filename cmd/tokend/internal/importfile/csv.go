package importfile

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"unicode"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

const (
	foreignPrefix = "$foreign-sha256$"
	// minForeignLen is the length from which a cell may be a foreign token.
	minForeignLen = 20
)

func csvColumns() []string {
	columns := []string{"id", "sha256", "token", "hash"}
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
		source.Repeated = append(source.Repeated, manage.Remark{Line: line, ID: shortID(r.ID), Reason: fmt.Sprintf("it repeats line %d", r.Line)})
		return nil
	})
	if err == nil {
		err = checkNoKeyIsStored(records)
	}
	if err != nil {
		return nil, err
	}
	for _, r := range records {
		if r.fault != nil {
			r.ID = shortID(r.ID)
		}
		source.add(r)
	}
	return &source, nil
}

// shortID cuts an id that is long enough to be a key in the wrong column.
func shortID(id string) string {
	if len(id) < minForeignLen {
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
	for _, field := range manage.TextFields {
		cell, filled := cells[field.Name]
		if !filled {
			continue
		}
		texts := []string{cell}
		if field.Kind == manage.List {
			texts = splitList(cell)
		}
		if err := r.Parse(field.Name, texts...); err != nil {
			return r, fmt.Errorf("%s: %w", field.Name, err)
		}
	}
	return r, nil
}

// parseSecret reads whichever of the columns sha256, token and hash is filled.
func parseSecret(cells row) (r record, err error) {
	digest, token, hash := cells["sha256"], cells["token"], cells["hash"]
	switch {
	case digest != "" && token != "", digest != "" && hash != "", token != "" && hash != "":
		return r, errors.New("fill only one of sha256, token and hash in a row")
	case digest != "":
		sum, err := parseDigest(digest)
		if err != nil {
			return r, fmt.Errorf("sha256: %w", err)
		}
		r.Hash, err = shadow.ParseHash(foreignPrefix + hex.EncodeToString(sum))
		return r, err
	case token != "":
		if err := checkTokenCell(token); err != nil {
			return r, fmt.Errorf("token: %w", err)
		}
		r = plaintext("", token)
		r.Foreign = true
		if r.fault == nil && !shadow.TokenShaped([]byte(token)) {
			_, r.fault = shadow.NewForeignCredential([]byte(token))
		}
	case strings.HasPrefix(hash, foreignPrefix):
		r.Hash, r.fault = shadow.ParseHash(hash)
	case hash != "":
		r = hashed("", hash)
		if _, err := parseDigest(hash); err == nil && r.fault != nil {
			r.fault = errors.New("the hash is a bare digest; if it is the SHA-256 of a key, name its column sha256")
		}
	default:
		r.fault = errors.New("the row has no sha256, token or hash")
	}
	return r, nil
}

// checkNoKeyIsStored refuses a table in which the text of one of its keys also
// appears as an id, a scope or a word of a comment, which are stored as they are.
func checkNoKeyIsStored(records []record) error {
	hashOf := func(key string) string {
		sum := sha256.Sum256([]byte(key))
		return foreignPrefix + hex.EncodeToString(sum[:])
	}
	keys := make(map[string]bool)
	for _, r := range records {
		if r.Foreign {
			keys[hashOf(r.Plaintext)] = true
		} else {
			keys[r.Hash.Text()] = true
		}
	}
	for _, r := range records {
		stored := r.ID + " " + strings.Join(r.Scopes, " ") + " " + r.Comment
		found := len(r.Plaintext) >= minForeignLen && strings.Contains(stored, r.Plaintext)
		for word := range strings.FieldsSeq(stored) {
			if len(word) >= minForeignLen {
				found = found || keys[hashOf(word)] || keys[hashOf(strings.TrimFunc(word, unicode.IsPunct))]
			}
		}
		if found {
			return fmt.Errorf("line %d: the id, a scope or the comment holds a key, which would be stored as plain text; take it out", r.Line)
		}
	}
	return nil
}
