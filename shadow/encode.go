package shadow

import (
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

const fileStart = "{\n  \"version\": "

// oneLine is the layout of an entry. It passes on whatever "meta" or a locked entry holds.
var oneLine = json.JoinOptions(
	jsontext.SpaceAfterColon(true), jsontext.SpaceAfterComma(true),
	jsontext.PreserveRawStrings(true), json.JoinOptions(lenient...),
)

type storedToken struct {
	Key      string           `json:"key,omitempty"`
	Hash     string           `json:"hash"`
	Previous []storedPrevious `json:"previous,omitempty"`
	Scopes   []string         `json:"scopes,omitempty"`
	Comment  string           `json:"comment,omitempty"`
	Created  time.Time        `json:"created,omitzero"`
	Expires  time.Time        `json:"expires,omitzero"`
	Disabled bool             `json:"disabled,omitzero"`
	Meta     jsontext.Value   `json:"meta,omitzero"`
}

type storedPrevious struct {
	Key   string    `json:"key,omitempty"`
	Hash  string    `json:"hash"`
	Until time.Time `json:"until,omitzero"`
}

// encodeEntry writes t and reads it back, so that the rules for what is written
// are the very rules for what is read.
func encodeEntry(t Token) (*Entry, error) {
	if err := CheckID(t.ID); err != nil {
		return nil, err
	}
	if !utf8.ValidString(t.Comment) {
		return nil, errors.New("a comment must be UTF-8")
	}
	stored := storedToken{
		Key: t.Current.Key, Hash: t.Current.Hash.Text(), Scopes: t.Scopes, Comment: t.Comment,
		Created: t.Created, Expires: t.Expires, Disabled: t.Disabled, Meta: t.Meta,
	}
	for _, c := range t.Previous {
		stored.Previous = append(stored.Previous, storedPrevious{c.Key, c.Hash.Text(), c.Until})
	}
	name, err := jsontext.AppendQuote(nil, t.ID)
	if err != nil {
		return nil, err
	}
	value, err := json.Marshal(stored, oneLine)
	if err != nil { // its message could quote the token's content
		return nil, errors.New(`a time is past the year 9999, or "meta" is not JSON`)
	}
	return parseEntry(string(name), string(value)), nil
}

// encodeFile lays sorted entries out, one a line.
func encodeFile(entries []*Entry) ([]byte, error) {
	size := 64
	for _, e := range entries {
		size += len(e.name) + len(e.value) + 8
	}
	out := fmt.Appendf(make([]byte, 0, size), fileStart+"%d,\n  \"tokens\": {", formatVersion)
	for i, e := range entries {
		if i > 0 {
			out = append(out, ',')
		}
		out = append(append(append(out, "\n    "...), e.name...), ": "...)
		if !strings.ContainsAny(e.value, "\r\n") {
			out = append(out, e.value...)
			continue
		}
		var err error
		if out, err = jsontext.AppendFormat(out, e.value, oneLine); err != nil {
			return nil, fmt.Errorf("cannot lay out the entry %s", Quote(e.id))
		}
	}
	if len(entries) > 0 {
		out = append(out, "\n  "...)
	}
	out = append(out, "}\n}\n"...)
	if len(out) > maxFileSize {
		return nil, fmt.Errorf("the edit would make %w", errTooLarge)
	}
	return out, nil
}
