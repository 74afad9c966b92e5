package admin_test

import (
	"encoding/base64"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

func TestBadInputNamesItsFieldAndChangesNothing(t *testing.T) {
	f := newFixture(t)
	f.add(shadow.Token{ID: "cust-1"})
	before := f.stored()
	const create, update, rotate = "POST /v1/tokens", "PATCH /v1/tokens/cust-1", "POST /v1/tokens/cust-1/rotate"
	check := func(line, body, want string) {
		t.Helper()
		if got := f.want(400, line, body).field("error"); !strings.Contains(got, want) {
			t.Errorf("%s %.80s: the error %q does not say %s", line, body, got, want)
		}
	}
	for field, values := range map[string][]string{
		"scopes":  {`"read"`, `[1]`, `[null]`, `["a b"]`, `[""]`, `["-"]`, `{}`},
		"expires": {`1`, `""`, `"soon"`, `"0s"`, `"-1h"`, `"1970-01-01"`, `"0001-01-01T00:00:00Z"`, `"01/02/2030"`},
		"comment": {`1`, `["a"]`, "\"\xff\"", `"\ud800"`},
		"meta":    {`[]`, `"{}"`, `1`, `false`, `{"a":1,"a":2}`, `{"a":}`, strings.Repeat(`{"a":`, 33) + "1" + strings.Repeat("}", 33)},
		"rate":    {`100`, `"100"`, `"0/s"`, `"-1/s"`, `"1/week"`, `"99999999999999999999/s"`},
		"cidrs":   {`"192.0.2.0/24"`, `[""]`, `[null]`, `["192.0.2.0/33"]`, `["192.0.2.1/24"]`, `["example.org"]`, `["fe80::1%eth0"]`},
	} {
		for _, value := range values {
			for _, line := range []string{create, update} {
				check(line, fmt.Sprintf(`{%q: %s}`, field, value), `"`+field+`"`)
			}
		}
	}
	for _, id := range []string{`1`, `""`, `"cust-a:b"`, `"cust-a\n"`, `"cust-a "`, `"cust-` + strings.Repeat("a", 251) + `"`} {
		check(create, `{"id": `+id+`}`, `"id"`)
	}
	for _, grace := range []string{`3600`, `""`, `"1"`, `"-1h"`, `"999y"`} {
		check(rotate, `{"grace": `+grace+`}`, `"grace"`)
	}
	for _, c := range []struct{ line, body, want string }{
		{update, `{"disabled": "true"}`, `"disabled"`},
		{create, `{"scope": ["read"]}`, `unknown field "scope"`},
		{create, `{"Rate": "1/s"}`, `unknown field "Rate"`},
		{create, `{"disabled": true}`, `unknown field "disabled"`},
		{create, `{"issues": {"prefix": "a"}}`, `unknown field "issues"`},
		{update, `{"id": "cust-2"}`, `unknown field "id"`},
		{rotate, `{"rate": "1/h"}`, `unknown field "rate"`},
		{create, `{"rate": "1/s", "rate": null}`, `"rate": a name is given twice`},
		{create, `{"comment": "` + strings.Repeat("x", 4096) + `"}`, "4 KiB"},
		{update, `{"meta": {"a": "` + strings.Repeat("x", 4096) + `"}}`, "4 KiB"},
		{create, `null`, "JSON object"},
		{create, `[]`, "JSON object"},
		{create, `{} {}`, "not valid JSON"},
		{create, `{"rate": "1/s",}`, "not valid JSON"},
		{create, `scopes=read`, "not valid JSON"},
		{create, `{"meta":` + strings.Repeat(`{"a":`, 10001), "not valid JSON"},
		{rotate + "?grace=1h", "", "no query"},
		{"DELETE /v1/tokens/cust-1", `{"grace": "1h"}`, "no body"},
		{"GET /v1/tokens?limit=0", "", `"limit"`},
		{"GET /v1/tokens?limit=1001", "", `"limit"`},
		{"GET /v1/tokens?limit=ten", "", `"limit"`},
		{"GET /v1/tokens?prefix=a&prefix=b", "", `"prefix" is given twice`},
		{"GET /v1/tokens?prefx=cust-a", "", `unknown parameter "prefx"`},
		{"GET /v1/tokens?prefix=%zz", "", "percent-escape"},
	} {
		check(c.line, c.body, c.want)
	}
	f.want(413, create, strings.Repeat(" ", 64<<10+1))
	f.want(431, create+"?"+strings.Repeat("a", 17<<10), "")
	if r := f.want(405, "PUT /v1/tokens/cust-1", "{}"); r.header.Get("Allow") != "DELETE, GET, PATCH" {
		t.Errorf("Allow is %q", r.header.Get("Allow"))
	}
	if f.stored() != before {
		t.Error("the store has changed")
	}
}

func TestAMisplacedSecretIsNotEchoedLoggedOrStored(t *testing.T) {
	f := newFixture(t)
	f.add(shadow.Token{ID: "cust-1"})
	const foreign = "sk_live_0123456789ab" // as short as one can be
	generated := string(shadow.GenerateToken())
	anywhere := []struct{ line, body string }{
		{"GET /SECRET", ""}, {"SECRET /v1/tokens", ""}, {"GET /v1/tokens/SECRET", ""}, {"DELETE /v1/tokens/cust-SECRET", ""},
		{"POST /v1/tokens/SECRET/rotate", ""}, {"GET /v1/tokens?SECRET", ""}, {"GET /v1/tokens?limit=SECRET", ""},
		{"GET /v1/tokens?after=SECRET&prefix=SECRET", ""}, {"GET /v1/tokens/%zzSECRET", ""},
		{"POST /v1/tokens", "SECRET"}, {"POST /v1/tokens", `{"SECRET": 1}`}, {"POST /v1/tokens", `{"SECRET": 1, "SECRET": 2}`},
		{"POST /v1/tokens", `{"id": "SECRET"}`}, {"POST /v1/tokens", `{"scopes": ["SECRET"]}`}, {"POST /v1/tokens", `{"expires": "SECRET"}`},
		{"POST /v1/tokens", `{"rate": "SECRET"}`}, {"POST /v1/tokens", `{"cidrs": ["SECRET"]}`}, {"POST /v1/tokens", `{"meta": "SECRET"}`},
		{"POST /v1/tokens/cust-1/rotate", `{"grace": "SECRET"}`},
	}
	// In free text, only a generated token can be told from other words.
	freeText := []struct{ line, body string }{
		{"POST /v1/tokens", `{"id": "cust-SECRET"}`}, {"POST /v1/tokens", `{"comment": "it is SECRET"}`},
		{"PATCH /v1/tokens/cust-1", `{"meta": {"key": "SECRET"}}`},
	}
	var seen strings.Builder
	send := func(secret, line, body string) {
		r := f.call(strings.ReplaceAll(line, "SECRET", secret), strings.ReplaceAll(body, "SECRET", secret))
		fmt.Fprintln(&seen, r.header, r.body)
	}
	for _, c := range anywhere {
		send(generated, c.line, c.body)
		send(foreign, c.line, c.body)
	}
	for _, c := range freeText {
		send(generated, c.line, c.body)
	}
	for _, secret := range []string{generated, foreign, generated + ":x", foreign + ":x"} {
		fmt.Fprintln(&seen, f.exchange(request(secret, "GET /v1/tokens", "")))
	}
	issued := f.want(201, "POST /v1/tokens", "").field("token")
	must(t, f.stop())

	for line := range strings.Lines(seen.String() + strings.Join(f.log.lines(""), "") + f.stored()) {
		for _, secret := range []string{generated, foreign, issued, f.token} {
			if strings.Contains(line, secret[len(secret)-16:]) {
				t.Errorf("a secret is in %s", line)
			}
		}
	}
}

func TestOnlyAnIssuerGetsIn(t *testing.T) {
	f := newFixture(t)
	issuer := func(id string, t shadow.Token) string {
		t.ID, t.Issues = id, shopIssuer()
		return f.add(t)
	}
	bearer := func(token string) string { return "Authorization: Bearer " + token + "\r\n" }
	for _, c := range []struct {
		name, headers string
		status        int
	}{
		{"an issuer", bearer(f.token), 200},
		{"with its id", bearer(issuerID + ":" + f.token), 200},
		{"with another id", bearer("other:" + f.token), 401},
		{"no token", "", 401},
		{"two tokens", bearer(f.token) + bearer(f.token), 401},
		{"Basic", "Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(issuerID+":"+f.token)) + "\r\n", 401},
		{"unknown", bearer(string(shadow.GenerateToken())), 401},
		{"disabled", bearer(issuer("off", shadow.Token{Disabled: true})), 401},
		{"expired", bearer(issuer("late", shadow.Token{Expires: time.Unix(1e9, 0)})), 401},
		{"no issuer", bearer(f.add(shadow.Token{ID: "root", Scopes: []string{"admin"}})), 403},
		{"an address from a header", "X-Forwarded-For: 192.0.2.1\r\n" +
			bearer(issuer("far", shadow.Token{CIDRs: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}})), 403},
	} {
		if r := f.exchange("GET /v1/tokens HTTP/1.1\r\nHost: tokend\r\n" + c.headers + "\r\n"); r.status != c.status {
			t.Errorf("%s: got %d %s, want %d", c.name, r.status, r.body, c.status)
		}
	}
	f.wantVerdict(verifycache.LacksScope, f.token)
}

func TestAnIssuerKeepsToItsOwnLimits(t *testing.T) {
	f := newFixture(t)
	f.change(issuerID, func(t *shadow.Token) { t.Issues.Prefix, t.Issues.Max = "g", 1 })
	f.want(403, "POST /v1/tokens", `{"id": "git"}`)
	f.want(403, "POST /v1/tokens", `{"id": "cust-1"}`)
	f.want(403, "POST /v1/tokens", `{"scopes": ["admin"]}`)
	f.want(201, "POST /v1/tokens", `{"id": "g1"}`)
	f.want(403, "POST /v1/tokens", `{"id": "g2"}`)
	f.want(204, "DELETE /v1/tokens/g1", "")

	f.change(issuerID, func(t *shadow.Token) { t.Rate = shadow.Rate{Requests: 2, Per: 24 * time.Hour} })
	if h := f.want(201, "POST /v1/tokens", `{"id": "g2"}`).header; h.Get("X-RateLimit-Limit") != "2" || h.Get("X-RateLimit-Remaining") != "1" {
		t.Errorf("the headers are %v", h)
	}
	f.want(200, "GET /v1/tokens", "")
	wait, err := time.ParseDuration(f.want(429, "DELETE /v1/tokens/g2", "").header.Get("Retry-After") + "s")
	if err != nil || wait > 12*time.Hour || wait < 11*time.Hour {
		t.Errorf("Retry-After is %v (%v), want half a day", wait, err)
	}
}
