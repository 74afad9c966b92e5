package shadow

import (
	"cmp"
	"errors"
	"time"
	"unicode/utf8"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// oneLine is the layout of an entry. It passes on whatever "meta" or a locked entry holds.
var oneLine = json.JoinOptions(
	jsontext.SpaceAfterColon(true), jsontext.SpaceAfterComma(true),
	jsontext.PreserveRawStrings(true), json.JoinOptions(lenient...),
)

type storedToken struct {
	Kind     string           `json:"kind,omitempty"`
	Key      string           `json:"key,omitempty"`
	Hash     string           `json:"hash,omitempty"`
	Previous []storedPrevious `json:"previous,omitempty"`
	Scopes   []string         `json:"scopes,omitempty"`
	Comment  string           `json:"comment,omitempty"`
	Created  time.Time        `json:"created,omitzero"`
	Expires  time.Time        `json:"expires,omitzero"`
	Disabled bool             `json:"disabled,omitzero"`
	CIDRs    []string         `json:"cidrs,omitempty"`
	Rate     string           `json:"rate,omitempty"`
	Quota    string           `json:"quota,omitempty"`
	Owner    string           `json:"owner,omitempty"`
	Issues   *storedIssuer    `json:"issues,omitzero"`
	Meta     jsontext.Value   `json:"meta,omitzero"`
}

type storedPrevious struct {
	Key   string    `json:"key,omitempty"`
	Hash  string    `json:"hash"`
	Until time.Time `json:"until,omitzero"`
}

type storedIssuer struct {
	Prefix string   `json:"prefix"`
	Scopes []string `json:"scopes"`
	Max    int      `json:"max"`
}

// encodeEntry writes t and reads it back, so that the rules for what is written
// are the very rules for what is read.
func encodeEntry(t Token) (*Entry, error) {
	if err := t.checkID(); err != nil {
		return nil, err
	}
	if !t.Current.Until.IsZero() {
		return nil, errors.New("the current secret cannot have an Until; set Expires to end the token")
	}
	if !utf8.ValidString(t.Comment) {
		return nil, errors.New("a comment must be UTF-8")
	}
	stored := storedToken{
		Key: t.Current.Key, Hash: t.Current.Hash.Text(), Scopes: t.Scopes, Comment: t.Comment,
		Created: t.Created, Expires: t.Expires, Disabled: t.Disabled, Meta: t.Meta, Kind: kindNames[t.Kind], Owner: t.Owner,
	}
	for _, c := range t.Previous {
		stored.Previous = append(stored.Previous, storedPrevious{c.Key, c.Hash.Text(), c.Until})
	}
	for _, cidr := range t.CIDRs {
		stored.CIDRs = append(stored.CIDRs, cidr.String())
	}
	if !t.Rate.IsZero() {
		stored.Rate = t.Rate.String()
	}
	if !t.Quota.IsZero() {
		stored.Quota = t.Quota.String()
	}
	if t.Issues != nil {
		stored.Issues = &storedIssuer{t.Issues.Prefix, t.Issues.Scopes, cmp.Or(t.Issues.Max, DefaultIssuerMax)}
	}
	value, err := json.Marshal(stored, oneLine)
	if err != nil { // its message could quote the token's content
		return nil, errors.New(`a time is past the year 9999, or "meta" is not JSON`)
	}
	return newEntry(t.ID, string(value))
}

// newEntry returns an entry that belongs to no snapshot yet.
func newEntry(id, value string) (*Entry, error) {
	name, err := jsontext.AppendQuote(nil, id)
	if err != nil {
		return nil, errors.New("an id must be UTF-8")
	}
	r := &chunk{text: string(appendLine(nil, string(name), value))}
	if !r.parse() || len(r.entries) != 1 {
		return nil, errors.New("an entry must be valid JSON on one line, nested at most 10,000 deep")
	}
	return &r.entries[0], nil
}
