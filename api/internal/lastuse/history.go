// Package lastuse keeps when each token was last accepted on this host.
//
// A [Tracker] counts in memory and saves to one JSON file; a [History] is that
// file read back. No verdict depends on either. A history never claims more
// than was seen: it vouches for a token only from that token's Since until Saved,
// and not for the pauses in between.
package lastuse

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/go-json-experiment/json"
)

const (
	fileName      = "last-use.json"
	formatVersion = 1
	maxFileSize   = 512 << 20

	// pauseShare is the largest part of a span, one in so many, that may have
	// gone untracked if a token is to count as unused for that span.
	pauseShare = 100
)

// A History is what a daemon saved about the use of its tokens.
type History struct {
	Version int       `json:"version"`
	File    string    `json:"file"` // the token.shadow that it is about
	Saved   time.Time `json:"saved"`
	// Final marks the save at shutdown, after which nothing was accepted.
	Final  bool           `json:"final"`
	Tokens map[string]Use `json:"tokens"`

	pauses []pause // oldest first
}

// A pause is a time in which nothing was tracked. The daemon was down, or ran
// without this state folder; there is no telling which.
type pause struct {
	From time.Time `json:"from"`
	To   time.Time `json:"to"`
}

// stateFile is a History as it is on disk.
type stateFile struct {
	History
	Pauses []pause `json:"pauses,omitempty"`
}

// A Use is the history of one id. The zero Use knows nothing.
type Use struct {
	// Since is when the tracking of this id began, or last began again.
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
	data, err := readRegular(path)
	if err != nil {
		return nil, err
	}
	// The version is read alone, since a newer one may have another shape.
	var head struct {
		Version int `json:"version"`
	}
	if json.Unmarshal(data, &head) == nil && head.Version > formatVersion {
		return nil, fmt.Errorf("%s is from a newer tokend", path)
	}
	var state stateFile
	if json.Unmarshal(data, &state) != nil || state.Version != formatVersion || state.Saved.IsZero() {
		return nil, fmt.Errorf("%s is damaged", path)
	}
	state.pauses = state.Pauses
	return &state.History, nil
}

// readRegular takes care because root reads from a folder that the daemon's
// user owns, where a link could lead anywhere and a FIFO would never end.
func readRegular(path string) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file", path)
	case info.Size() > maxFileSize:
		return nil, fmt.Errorf("%s is larger than 512 MiB", path)
	}
	data := make([]byte, info.Size())
	_, err = io.ReadFull(f, data)
	return data, err
}

func (h *History) encode() ([]byte, error) {
	const usualEntry = 176 // bytes; growing to a large size by steps would need several times as much
	out := bytes.NewBuffer(make([]byte, 0, usualEntry*len(h.Tokens)))
	// Given a bytes.Buffer, the encoder would double one that is nearly full.
	err := json.MarshalWrite(struct{ io.Writer }{out}, stateFile{*h, h.pauses}, json.Deterministic(true))
	return out.Bytes(), err
}

// Unused reports whether a token is known to have gone unused for the whole of
// the latest span. One created within the span has not.
//
// Only tracked time counts towards the span. Nothing is claimed if more than a
// hundredth of it went untracked, or if the history is that far out of date.
func (h *History) Unused(id string, created time.Time, span time.Duration) bool {
	return h.unusedAt(time.Now(), id, created, span)
}

func (h *History) unusedAt(now time.Time, id string, created time.Time, span time.Duration) bool {
	allowed := span / pauseShare
	if now.Sub(h.Saved) > max(allowed, overdue) {
		return false
	}
	start := h.Saved.Add(-span)
	for _, p := range slices.Backward(h.pauses) {
		if !p.To.After(start) {
			break
		}
		length := p.To.Sub(p.From)
		if allowed -= length; allowed < 0 {
			return false
		}
		start = start.Add(-length)
	}
	use := h.Tokens[id]
	// Uses are kept to the second, so one may be up to a second later than it says.
	return !use.Since.IsZero() && !use.Since.After(start) && !created.After(start) && !use.Last.Add(time.Second).After(start)
}
