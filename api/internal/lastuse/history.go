// Package lastuse keeps when each token was last accepted on this host.
//
// A [Tracker] counts in memory and saves to one JSON file; a [History] is that
// file read back. No verdict depends on either. A history never claims more
// than was seen: it vouches for a token only from that token's Since until Saved.
package lastuse

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/go-json-experiment/json"
)

const (
	fileName      = "last-use.json"
	formatVersion = 1
)

// A History is what a daemon saved about the use of its tokens.
type History struct {
	Version int       `json:"version"`
	File    string    `json:"file"` // the token.shadow that it is about
	Saved   time.Time `json:"saved"`
	// Final marks the save at shutdown, after which nothing was accepted.
	Final  bool           `json:"final"`
	Tokens map[string]Use `json:"tokens"`
}

// A Use is the history of one id. The zero Use knows nothing.
type Use struct {
	// Since is when the unbroken tracking of this id began.
	Since time.Time `json:"since"`
	// Last is the last acceptance of any secret, be it one that has since ended.
	Last time.Time `json:"last,omitzero"`
	// Secrets has the live secrets that have been accepted.
	Secrets []SecretUse `json:"secrets,omitempty"`
}

// A SecretUse is the last acceptance of one secret.
type SecretUse struct {
	Key  string    `json:"key"` // empty for one that is not a generated token
	Last time.Time `json:"last"`
}

// Secret returns when the secret with that KEY was last accepted, or the zero time.
func (u Use) Secret(key string) time.Time {
	for _, s := range u.Secrets {
		if s.Key == key {
			return s.Last
		}
	}
	return time.Time{}
}

// Read reads the history that is saved in dir.
func Read(dir string) (*History, error) {
	path := filepath.Join(dir, fileName)
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var h History
	if json.Unmarshal(data, &h) != nil || h.Version < 1 {
		return nil, fmt.Errorf("%s is damaged", path)
	}
	if h.Version > formatVersion {
		return nil, errors.New(path + " is from a newer tokend")
	}
	return &h, nil
}

// Unused reports whether a token is known to have gone unused for the whole
// span before the history was saved. One created within the span has not.
func (h *History) Unused(id string, created time.Time, span time.Duration) bool {
	use, start := h.Tokens[id], h.Saved.Add(-span)
	// Uses are kept to the second, so one may be up to a second later than it says.
	return !use.Since.IsZero() && !use.Since.After(start) && !created.After(start) && !use.Last.Add(time.Second).After(start)
}
