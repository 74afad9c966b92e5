package wire

import (
	"encoding/json"
	"net/url"
	"strings"
	"time"
)

// A Token describes one entry, for `tokend show --json` and the management API
// alike. It holds no hash. Every field is always present, and a time or count
// that is not set or not known is null.
type Token struct {
	ID           string           `json:"id"`
	State        string           `json:"state"` // "active", "disabled", "expired" or "locked"
	Fault        string           `json:"fault"` // why the entry is locked
	Disabled     bool             `json:"disabled"`
	Scopes       []string         `json:"scopes"`
	Scheme       string           `json:"scheme"`
	Key          string           `json:"key"` // the public part of a generated token
	Comment      string           `json:"comment"`
	Created      *time.Time       `json:"created"`
	Expires      *time.Time       `json:"expires"`
	Rate         string           `json:"rate"` // such as "100/m"; empty for no limit
	CIDRs        []string         `json:"cidrs"`
	Issues       *Issuer          `json:"issues"` // nil unless the token is an issuer
	Uses         *uint64          `json:"uses"`   // requests accepted on this host since TrackedSince
	LastUsed     *time.Time       `json:"last_used"`
	TrackedSince *time.Time       `json:"tracked_since"`
	TrackedUntil *time.Time       `json:"tracked_until"`
	Previous     []PreviousSecret `json:"previous"`
	Meta         json.RawMessage  `json:"meta"`
}

// A PreviousSecret describes an earlier secret that is still valid.
type PreviousSecret struct {
	Scheme   string     `json:"scheme"`
	Key      string     `json:"key"`
	Until    *time.Time `json:"until"`
	LastUsed *time.Time `json:"last_used"`
}

// An Issuer says which tokens an entry may manage.
type Issuer struct {
	Prefix string   `json:"prefix"`
	Scopes []string `json:"scopes"`
	Max    int      `json:"max"`
}

// An EditedToken answers a create, a change or a rotation.
type EditedToken struct {
	Token
	Secret      string   `json:"token,omitempty"`       // from a create or a rotation
	Unconfirmed []string `json:"unconfirmed,omitempty"` // with status 202
	Error       string   `json:"error,omitempty"`       // with status 503, if the edit may not survive a crash
}

// Unconfirmed answers a delete that some hosts of a fleet have not confirmed.
type Unconfirmed struct {
	Hosts []string `json:"unconfirmed"`
}

// A TokenPage answers GET /v1/tokens.
type TokenPage struct {
	Tokens []Token `json:"tokens"`
	Next   string  `json:"next"` // the "after" of the next page; empty on the last
}

// NoSuchToken is the error of a 404 that is about an id, and not about a route.
const NoSuchToken = "no such token"

// TokenPath returns the path of a token. It escapes dots too, so that nothing
// on the way takes the id ".." for a directory.
func TokenPath(id string) string {
	return "/v1/tokens/" + strings.ReplaceAll(url.PathEscape(id), ".", "%2E")
}
