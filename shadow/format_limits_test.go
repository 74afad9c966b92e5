package shadow_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

func TestParseRate(t *testing.T) {
	for text, want := range map[string]shadow.Rate{
		"1/s": {1, time.Second}, "100/m": {100, time.Minute}, "7/h": {7, time.Hour}, "1000000000/d": {1e9, 24 * time.Hour},
		"": {}, "none": {}, "0/s": {}, "-1/s": {}, "+1/s": {}, "1.5/s": {}, "100": {}, "100/": {}, "1/month": {}, "1,0/s": {}, "1 0/s": {}, "1/5m": {}, "1000000001/d": {},
	} {
		got, err := shadow.ParseRate(text)
		if got != want || (err != nil) != want.IsZero() || err == nil && got.String() != text {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
}

func TestParseCIDR(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.0/24": "192.0.2.0/24", "192.0.2.7": "192.0.2.7/32", "2001:DB8::1": "2001:db8::1/128", "0.0.0.0/0": "0.0.0.0/0",
		"::ffff:192.0.2.7": "192.0.2.7/32", "::ffff:192.0.2.0/120": "192.0.2.0/24",
		"192.0.2.7/24": "all of 192.0.2.0/24", "fe80::1%eth0": "not an address", "192.0.2.0/33": "not an address", "010.0.0.1": "not an address", "": "not an address",
	} {
		if got, err := shadow.ParseCIDR(text); err == nil && got.String() != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, %v; want %s", text, got, err, want)
		}
	}
}

func TestAllowsAddress(t *testing.T) {
	snapshot := parse(t, file(`"any": `+plain, `"some": {"hash": "SHA1", "cidrs": ["192.0.2.0/24", "2001:db8::/32"]}`))
	for text, want := range map[string]bool{
		"192.0.2.255": true, "::ffff:192.0.2.1": true, "2001:db8::1": true, "2001:db8::1%eth0": true, "192.0.3.0": false, "::192.0.2.1": false, "unknown": false,
	} {
		address, _ := netip.ParseAddr(text)
		if snapshot.ByID("some").AllowsAddress(address) != want || !snapshot.ByID("any").AllowsAddress(address) {
			t.Errorf("%s: want %v", text, want)
		}
	}
}

func TestLimitsSurviveAnEdit(t *testing.T) {
	const limits = `"cidrs": ["192.0.2.0/24"], "rate": "100/m", "issues": {"prefix": "cust-", "scopes": ["read"], "max": 10000}}`
	path := saved(t, file(`"x": {"hash": "SHA1", `+strings.Replace(limits, `, "max": 10000`, "", 1)))
	must(t, shadow.Edit(t.Context(), path, changing("x", disable)))
	wantContent(t, path, file(`"x": {"hash": "SHA1", "disabled": true, `+limits))

	for field, change := range map[string]func(*shadow.Token){
		"cidrs":  func(x *shadow.Token) { x.CIDRs = nil },
		"rate":   func(x *shadow.Token) { x.Rate.Per = time.Hour },
		"issues": func(x *shadow.Token) { x.Issues.Max = 1 },
	} {
		before := parse(t, content(t, path)).ByID("x").Token()
		must(t, shadow.Edit(t.Context(), path, changing("x", change)))
		if got := shadow.Differences(before, parse(t, content(t, path)).ByID("x").Token()); len(got) != 1 || got[0] != field {
			t.Errorf("changing %s changed %q", field, got)
		}
	}
}

func TestHasScopes(t *testing.T) {
	scopes := make([]string, 100_000)
	for i := range scopes {
		scopes[i] = fmt.Sprint("s", i)
	}
	e := parse(t, file(`"x": {"hash": "SHA1", "scopes": ["`+strings.Join(scopes, `", "`)+`"]}`)).ByID("x")
	// Were the time their product, the last case would take minutes.
	for _, n := range []int{0, 1, 4, 5, 100_000} {
		asked := scopes[len(scopes)-n:]
		if !e.HasScopes(asked) || e.HasScopes(append([]string{"s"}, asked...)) {
			t.Errorf("wrong for %d scopes", n)
		}
	}
}

func TestLimitsAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]string{"100 / M": "100/m", " 1,000 per Day\t": "1000/d", "5/sec": "5/s"} {
		if got, err := shadow.ParseRate(text); err != nil || got.String() != want {
			t.Errorf("the rate %q: got %v, %v", text, got, err)
		}
	}
	for text, want := range map[string]string{
		"1000/month": "1000/month", "1,000 / Month": "1000/month", "5 per hour": "5/h", "7/D": "7/d", "3/total": "3/total",
		"1000/m": "none", "0/d": "none", "1.000/d": "none", "1000": "none", "1000000000000001/d": "none",
	} {
		if got, err := shadow.ParseQuota(text); got.String() != want || (err != nil) != got.IsZero() {
			t.Errorf("the quota %q: got %v, %v", text, got, err)
		}
	}
	if got, err := shadow.ParseCIDR(" 192.0.2.0 / 24 "); err != nil || got.String() != "192.0.2.0/24" {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestPeriodsFollowTheCalendarInUTC(t *testing.T) {
	at := time.Date(2028, 3, 1, 4, 59, 0, 0, time.FixedZone("", 5*3600+1800)) // 23:29 on a leap day
	for period, want := range map[shadow.Period]string{
		shadow.Hour: "2028-02-29 23:00:00 to 2028-03-01 00:00:00", shadow.Day: "2028-02-29 00:00:00 to 2028-03-01 00:00:00",
		shadow.Month: "2028-02-01 00:00:00 to 2028-03-01 00:00:00", shadow.Total: "0001-01-01 00:00:00 to 0001-01-01 00:00:00",
	} {
		if start, end := period.Bounds(at); start.Format(time.DateTime)+" to "+end.Format(time.DateTime) != want {
			t.Errorf("%s: got %v to %v", period, start, end)
		}
	}
}
