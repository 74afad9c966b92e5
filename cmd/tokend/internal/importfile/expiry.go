package importfile

import (
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// lastExpiry is the end of the year 9999, past which RFC 3339 has no form.
const lastExpiry = 253402300799

var (
	errNotATime = errors.New("not a date such as 2030-01-31, or a time such as 2030-01-31 12:00:00+01:00; " +
		"the year needs four digits, and a zone must be UTC or an offset")

	// unixTime matches seconds or milliseconds from 2001 to 2286. A number of any
	// other length could be one of several things.
	unixTime    = regexp.MustCompile(`^([1-9]\d{9})(\d{3}|\.\d+)?$`)
	dateAndTime = regexp.MustCompile(`^(.*?)(?:[T ,]+(\d\d?:\d\d.*?) ?(?:UTC|GMT)?)?$`)

	// In these, a space stands for any separator.
	dateLayouts = []string{"2006 1 2", "2 1 2006", "1 2 2006", "2 Jan 2006", "2 January 2006", "Jan 2 2006", "January 2 2006"}
)

// parseExpiry reads a time as databases and spreadsheets print one. It returns
// the zero time for never.
func parseExpiry(cell string) (time.Time, error) {
	text := strings.ToUpper(strings.Join(strings.Fields(cell), " "))
	if text == "" || text == "NEVER" || text == "INFINITY" {
		return time.Time{}, nil
	}
	if match := unixTime.FindStringSubmatch(text); match != nil {
		seconds, err := strconv.ParseInt(match[1], 10, 64)
		return time.Unix(seconds, 0).UTC(), err
	}
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		return time.Time{}, errors.New("this number is no Unix time of 10 or 13 digits, and may count days or mean never; write a date such as 2030-01-31, or nothing for never")
	}
	parts := dateAndTime.FindStringSubmatch(text)
	date, err := parseDate(parts[1])
	if err != nil {
		return time.Time{}, err
	}
	t, err := atTimeOfDay(date, strings.ReplaceAll(parts[2], " ", ""))
	switch {
	case err != nil:
		return time.Time{}, err
	case t.Unix() <= 0 || t.Unix() > lastExpiry:
		return time.Time{}, errors.New("a time outside the years 1970 to 9999 may mean never or long ago; write a real date, or nothing for never")
	}
	return t.UTC(), nil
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
		return time.Time{}, errNotATime
	case 1:
		return dates[0], nil
	}
	return time.Time{}, errors.New("the date is ambiguous, since either its day or its month may come first; write it as YYYY-MM-DD")
}

// atTimeOfDay takes a time without a zone as UTC.
func atTimeOfDay(date time.Time, text string) (time.Time, error) {
	if text == "" {
		return date, nil
	}
	for _, clock := range []string{"15:04:05", "15:04", "3:04:05PM", "3:04PM"} {
		for _, zone := range []string{"", "Z07", "Z07:00", "Z0700"} {
			if t, err := time.Parse(clock+zone, text); err == nil {
				return time.Date(date.Year(), date.Month(), date.Day(), t.Hour(), t.Minute(), t.Second(), t.Nanosecond(), offsetOf(t)), nil
			}
		}
	}
	return time.Time{}, errNotATime
}

// offsetOf keeps the host's own zone, and its summer time, out of the result.
func offsetOf(t time.Time) *time.Location { return time.FixedZone(t.Zone()) }
