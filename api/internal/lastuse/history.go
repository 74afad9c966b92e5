// Package lastuse keeps when each token was last accepted, and how often, on this host.
//
// A [Tracker] counts in memory and saves to one JSON file; a [History] is that
// file read back. No verdict depends on either. A history never claims more
// than was seen: it covers a token only from that token's Since until Saved,
// and not the pauses in between.
package lastuse

import (
	"slices"
	"time"
)

const (
	// longestPause is the longest pause after which tracking continues instead of starting again.
	longestPause = 24 * time.Hour
	maxPauses    = 1000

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
// without this state directory; there is no telling which.
type pause struct {
	From time.Time `json:"from"`
	To   time.Time `json:"to"`
}

// A Use is the history of one id. The zero Use knows nothing.
type Use struct {
	// Since is when the tracking of this id began, or last began again.
	Since time.Time `json:"since"`
	// Last is the last acceptance of any secret, even one that has since ended.
	Last time.Time `json:"last,omitzero"`
	// Uses counts the acceptances from Since on.
	Uses uint64 `json:"uses,omitzero"`
	// Secrets has the secrets that have been accepted, and were live at the latest use.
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

// addPause moves the history on to now, over a time in which nothing was tracked.
// It reports false if tracking has to begin again, since the time is too long or negative.
func (h *History) addPause(now time.Time) bool {
	if length := now.Sub(h.Saved); length < 0 || length > longestPause {
		h.pauses, h.Saved = nil, now
		return false
	}
	if len(h.pauses) >= maxPauses {
		// Joining the two oldest can only make the history claim less.
		h.pauses[1].From = h.pauses[0].From
		h.pauses = h.pauses[1:]
	}
	h.pauses, h.Saved = append(h.pauses, pause{h.Saved, now}), now
	return true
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
