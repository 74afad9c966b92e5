package client

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"
	"unicode/utf8"
)

// TokenFields are what an issuer can set on a token. A nil field is left as it
// is, and one that is empty or points to a zero value is cleared.
type TokenFields struct {
	Scopes   []string
	Expires  *time.Time
	Comment  *string
	Meta     json.RawMessage // a JSON object
	Rate     *string         // such as "100/m"
	CIDRs    []string        // such as "192.0.2.0/24"
	Disabled *bool           // for Update alone
}

// encode returns the body of a request, with the id if there is one.
func (f TokenFields) encode(id string) ([]byte, error) {
	// encoding/json would put U+FFFD for each stray byte, and say nothing.
	if !utf8.ValidString(id) || f.Comment != nil && !utf8.ValidString(*f.Comment) {
		return nil, errors.New("a token's id and comment must be UTF-8")
	}
	body := struct {
		ID       string          `json:"id,omitzero"`
		Scopes   []string        `json:"scopes,omitzero"`
		Expires  string          `json:"expires,omitzero"`
		Comment  *string         `json:"comment,omitzero"`
		Meta     json.RawMessage `json:"meta,omitzero"`
		Rate     *string         `json:"rate,omitzero"`
		CIDRs    []string        `json:"cidrs,omitzero"`
		Disabled *bool           `json:"disabled,omitzero"`
	}{id, f.Scopes, "", f.Comment, f.Meta, f.Rate, f.CIDRs, f.Disabled}
	if f.Expires != nil {
		body.Expires = f.Expires.UTC().Format(time.RFC3339Nano)
		if f.Expires.IsZero() {
			body.Expires = "never"
		}
	}
	if f.Meta != nil && len(f.Meta) == 0 {
		body.Meta = json.RawMessage("null")
	}
	text, err := json.Marshal(body)
	if err != nil {
		return nil, fmt.Errorf("a token's Meta must be JSON: %w", err)
	}
	return text, nil
}
