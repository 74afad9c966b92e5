package manage

import (
	"errors"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

const day = 24 * time.Hour

var (
	errDuration = errors.New("not a duration such as 90d, 12h, 30m or 2s, of at most 290 years")
	errTime     = errors.New("not a date such as 2030-01-31, or a time such as 2030-01-31 12:00:00+01:00; " +
		"the year needs four digits, and a zone must be UTC or an offset")

	// unixTime matches seconds or milliseconds from 2001 to 2286. A number of any
	// other length could be one of several things.
	unixTime    = regexp.MustCompile(`^([1-9]\d{9})(\d{3}|\.\d+)?$`)
	dateAndTime = regexp.MustCompile(`^(.*?)(?:[T ,]+(\d\d?:\d\d.*?) ?(?:UTC|GMT)?)?$`)

	// In these, a space stands for any separator.
	dateLayouts = []string{
		"2006 1 2", "2 1 2006", "1 2 2006", "2 Jan 2006", "2 January 2006", "Jan 2 2006", "January 2 2006",
	}
)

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

// parseExpiry reads a duration from now, or what [ParseTime] does.
func parseExpiry(text string, now time.Time) (time.Time, error) {
	span, err := ParseDuration(text)
	switch {
	case err != nil:
		t, err := ParseTime(text)
		if err == errTime && !now.IsZero() {
			err = errors.New("give a duration (90d, 12h), a date (2030-01-31), a time (2030-01-31T12:00:00Z) or never")
		}
		return t, err
	case span == 0:
		return time.Time{}, errors.New("zero could mean now or never; give a time, or never")
	case now.IsZero():
		return time.Time{}, errors.New("a duration would move on each run; give a date, a time or never")
	}
	return after(now, span), nil
}

// ParseTime reads a date or a time as people, databases and spreadsheets write
// one. Without a zone it is UTC. For "never" it returns the zero time.
func ParseTime(text string) (time.Time, error) {
	text = strings.ToUpper(strings.Join(strings.Fields(text), " "))
	if text == "NEVER" || text == "INFINITY" {
		return time.Time{}, nil
	}
	if match := unixTime.FindStringSubmatch(text); match != nil {
		seconds, err := strconv.ParseInt(match[1], 10, 64)
		return time.Unix(seconds, 0).UTC(), err
	}
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		return time.Time{}, errors.New("this number is no Unix time of 10 or 13 digits, and may count days " +
			"or mean never; write a date such as 2030-01-31, or never")
	}
	parts := dateAndTime.FindStringSubmatch(text)
	date, err := parseDate(parts[1])
	if err != nil {
		return time.Time{}, err
	}
	t, err := atTimeOfDay(date, strings.ReplaceAll(parts[2], " ", ""))
	if err != nil {
		return time.Time{}, err
	}
	return t.UTC(), CheckTime(t)
}

// CheckTime refuses a time that the store cannot hold, and the early ones that
// other systems write for "never".
func CheckTime(t time.Time) error {
	if t.Unix() <= 0 || t.UTC().Year() > 9999 {
		return errors.New("a time outside the years 1970 to 9999 may mean never or long ago; " +
			"write a real date, or never")
	}
	return nil
}

// parseDate accepts day and month in either order, if only one date can be meant.
func parseDate(text string) (time.Time, error) {
	text = strings.Join(strings.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune("-/., ", r) }), " ")
	var dates []time.Time
	for _, layout := range dateLayouts {
		if date, err := time.Parse(layout, text); err == nil {
			dates = append(dates, date)
		}
	}
	switch dates = slices.CompactFunc(dates, time.Time.Equal); len(dates) {
	case 0:
		return time.Time{}, errTime
	case 1:
		return dates[0], nil
	}
	return time.Time{}, errors.New("the date is ambiguous, since either its day or its month may come first; " +
		"write it as YYYY-MM-DD")
}

func atTimeOfDay(date time.Time, text string) (time.Time, error) {
	if text == "" {
		return date, nil
	}
	for _, clock := range []string{"15:04:05", "15:04", "3:04:05PM", "3:04PM"} {
		for _, zone := range []string{"", "Z07", "Z07:00", "Z0700"} {
			if t, err := time.Parse(clock+zone, text); err == nil {
				offset := time.FixedZone(t.Zone()) // keeps the host's zone and its summer time out
				year, month, day := date.Date()
				return time.Date(year, month, day, t.Hour(), t.Minute(), t.Second(), t.Nanosecond(), offset), nil
			}
		}
	}
	return time.Time{}, errTime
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
