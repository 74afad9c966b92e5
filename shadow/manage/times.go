package manage

import (
	"errors"
	"math"
	"strconv"
	"strings"
	"time"
)

const day = 24 * time.Hour

var errDuration = errors.New("not a duration such as 90d, 12h, 30m or 2s, of at most 290 years")

// ParseDuration reads Go's durations, with whole days in front: 90d, 1d12h, 2s.
func ParseDuration(text string) (time.Duration, error) {
	var days uint64
	if count, rest, found := strings.Cut(text, "d"); found {
		var err error
		if days, err = strconv.ParseUint(count, 10, 64); err != nil {
			return 0, errDuration
		}
		text = "0s" + rest
	}
	span, err := time.ParseDuration(text)
	if err != nil || span < 0 || days > uint64((math.MaxInt64-span)/day) {
		return 0, errDuration
	}
	return time.Duration(days)*day + span, nil
}

// ParseExpiry reads a duration from now, a date, an RFC 3339 time, or "never",
// for which it returns the zero time.
func ParseExpiry(text string, now time.Time) (time.Time, error) {
	if strings.EqualFold(text, "never") {
		return time.Time{}, nil
	}
	if span, err := ParseDuration(text); err == nil {
		if span == 0 {
			return time.Time{}, errors.New("zero could mean now or never; give a time, or never")
		}
		return after(now, span), nil
	}
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		// Before 1970 lies Go's zero time, which would be stored as never.
		if t, err := time.Parse(layout, strings.ToUpper(text)); err == nil && t.Unix() >= 0 && t.UTC().Year() <= 9999 {
			return t.UTC(), nil
		}
	}
	return time.Time{}, errors.New("give a duration (90d, 12h), a date (2030-01-31), a time with its zone (2030-01-31T12:00:00Z) or never")
}

// after returns the end of a span as it is stored, or the zero time for no span.
// It rounds down, and to whole seconds only where a second does not matter.
func after(now time.Time, span time.Duration) time.Time {
	switch {
	case span == 0:
		return time.Time{}
	case span < time.Minute:
		return now.Add(span).UTC().Truncate(time.Millisecond)
	}
	return now.Add(span).UTC().Truncate(time.Second)
}
