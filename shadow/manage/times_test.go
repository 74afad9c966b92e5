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
		if got, err := ParseExpiry(text, now); err != nil || got.Format(time.RFC3339Nano) != want {
			t.Errorf("ParseExpiry(%q) = %v, %v; want %s", text, got, err, want)
		}
	}
	for _, text := range []string{
		"", "0", "0d", "90", "d", "-1h", "-1d", "1d-1h", "1.5d", "1y", "106752d", "99999999999999999999d",
		"2031-02-30", "2031-02-03T04:05:06", "03/02/2031", "0001-01-01", "9999-12-31T23:59:59-01:00",
	} {
		if got, err := ParseExpiry(text, now); err == nil {
			t.Errorf("ParseExpiry(%q) = %v, want an error", text, got)
		}
	}
}
