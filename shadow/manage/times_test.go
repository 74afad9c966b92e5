package manage

import (
	"testing"
	"time"
)

func TestParseExpiry(t *testing.T) {
	now := time.Date(2030, 1, 1, 10, 0, 0, 250e6, time.FixedZone("", 3600))
	for text, want := range map[string]string{
		"90d":                       "2030-04-01T09:00:00Z",
		"1d12h":                     "2030-01-02T21:00:00Z",
		"12h":                       "2030-01-01T21:00:00Z",
		"2s":                        "2030-01-01T09:00:02.25Z",
		"2031-02-03":                "2031-02-03T00:00:00Z",
		"2031-02-03T04:05:06+02:00": "2031-02-03T02:05:06Z",
		"2031-02-03t04:05:06z":      "2031-02-03T04:05:06Z",
		"never":                     "0001-01-01T00:00:00Z",
	} {
		if got, err := parseExpiry(text, now); err != nil || got.Format(time.RFC3339Nano) != want {
			t.Errorf("parseExpiry(%q) = %v, %v; want %s", text, got, err, want)
		}
	}
	for _, text := range []string{
		"", "0", "0d", "90", "d", "-1h", "-1d", "1d-1h", "1.5d", "1y", "106752d", "99999999999999999999d",
		"2031-02-30", "03/02/2031", "1970-01-01", "0001-01-01", "9999-12-31T23:59:59-01:00",
	} {
		if got, err := parseExpiry(text, now); err == nil {
			t.Errorf("parseExpiry(%q) = %v, want an error", text, got)
		}
	}
}

func TestParseTime(t *testing.T) {
	for want, cells := range map[string][]string{
		"0001-01-01T00:00:00Z": {"never", "infinity"},
		"2030-05-05T00:00:00Z": {"5/5/2030", "5 May 2030"},
		"2030-01-31T00:00:00Z": {"2030-01-31", "2030/1/31", "31.01.2030", "31/1/2030", "1/31/2030", "31-Jan-2030", "January 31, 2030"},
		"2030-01-31T14:30:00Z": {
			"2030-01-31T14:30:00Z", "2030-01-31t14:30:00.000z", "2030-01-31 14:30", "2030-01-31 14:30:00+00", "2030-01-31 20:00:00+05:30",
			"2030-01-31 09:30:00 -0500", "2030-01-31 14:30:00 UTC", "2030-01-31 14:30:00 +0000 UTC", "1/31/2030 2:30 PM",
			"Jan 31, 2030, 2:30:00\u202fpm", "1896100200", "1896100200000", "1896100200.000000",
		},
	} {
		for _, cell := range cells {
			if got, err := ParseTime(cell); err != nil || got.Format(time.RFC3339Nano) != want {
				t.Errorf("%q: got %v, %v; want %s", cell, got, err, want)
			}
		}
	}
}
