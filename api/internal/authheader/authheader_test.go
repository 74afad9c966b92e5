package authheader

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"
)

func basic(pair string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(pair)) }

// parsed is a Value that can be compared.
type parsed struct {
	id, secret, whole string
	basic             bool
}

func (c Value) parsed() parsed {
	return parsed{string(c.ID), string(c.Secret), string(c.Whole), c.Basic}
}

func alone(token string) parsed      { return parsed{secret: token} }
func exact(id, secret string) parsed { return parsed{id: id, secret: secret} }
func either(id, secret string) parsed {
	return parsed{id: id, secret: secret, whole: id + ":" + secret}
}
func named(name, password string) parsed {
	return parsed{id: name, secret: password, basic: true}
}

var malformed parsed

// These read the same in Authorization and in a header that is named.
var schemes = map[string]parsed{
	"Bearer tkd_abc":                  alone("tkd_abc"),
	"bEARER tkd_abc":                  alone("tkd_abc"),
	" Bearer   tkd_abc \t":            alone("tkd_abc"),
	"Bearer ci:a:b:":                  either("ci", "a:b:"),
	"Bearer ci:":                      either("ci", ""),
	"Bearer build bot:two words":      either("build bot", "two words"),
	"Bearer :tkd_abc":                 either("", "tkd_abc"),
	"Bearer ci:100%25==":              either("ci", "100%25=="),
	basic("ci:a:b"):                   named("ci", "a:b"),
	basic(":tkd_abc"):                 named("", "tkd_abc"),
	basic("tkd_abc:"):                 named("tkd_abc", ""),
	basic("zoë: caf\xe9 "):            named("zoë", " caf\xe9 "),
	"BASIC Y2k6eA==":                  named("ci", "x"),
	"PBSAPIToken=root@pam!sync:0f-3a": exact("root@pam!sync", "0f-3a"),
	"pbsapitoken root@pam!sync:0f-3a": exact("root@pam!sync", "0f-3a"),
	"PBSAPIToken=a%40b:c%3Ad+e%e9":    exact("a%40b", "c:d+e\xe9"),
	"Token tkd_abc":                   alone("tkd_abc"),
	"api-key  tkd_abc":                alone("tkd_abc"),
	"tkd_abc":                         alone("tkd_abc"),
	"c2hvcA==":                        alone("c2hvcA=="),
	"Bearertkd_abc":                   alone("Bearertkd_abc"),
	"Basic=Y2k6eA==":                  alone("Basic=Y2k6eA=="),
	"Ba\u017fic Y2k6eA==":             alone("Ba\u017fic Y2k6eA=="),
	"":                                malformed,
	"Bearer":                          malformed,
	"Bearer  ":                        malformed,
	"Basic Y2k6eA":                    malformed,
	"Basic Y2k6eA==, Basic Y2k6eA==":  malformed,
	"Basic ci:x":                      malformed,
	basic("tkd_abc"):                  malformed,
	basic(":"):                        malformed,
	"PBSAPIToken=tkd_abc":             malformed,
	"PBSAPIToken=ci:":                 malformed,
	"PBSAPIToken=ci:100%":             malformed,
}

func expectParse(t *testing.T, parse func([]byte) Value, cases map[string]parsed) {
	t.Helper()
	for value, want := range cases {
		if got := parse([]byte(value)); got.parsed() != want || got.IsZero() != (want == malformed) {
			t.Errorf("%q gives %+v, want %+v", value, got.parsed(), want)
		}
	}
}

func TestParseAuthorization(t *testing.T) {
	expectParse(t, ParseAuthorization, schemes)
	expectParse(t, ParseAuthorization, map[string]parsed{
		"Token ci:x": alone("ci:x"), "ci:x": alone("ci:x"), "PBSAPITo\u212aen=ci:x": alone("PBSAPITo\u212aen=ci:x"),
	})
}

func TestParseAPIKey(t *testing.T) {
	expectParse(t, ParseAPIKey, map[string]parsed{
		"tkd_abc": alone("tkd_abc"), " ci:a:b\t": either("ci", "a:b"), ":tkd_abc": either("", "tkd_abc"),
		"": malformed, " ": malformed,
	})
}

func TestParseAnyForm(t *testing.T) {
	expectParse(t, ParseAnyForm, schemes)
	expectParse(t, ParseAnyForm, map[string]parsed{
		"ci:two words": either("ci", "two words"),
		"Token a:b":    {id: "Token a", secret: "b", whole: "a:b"},
	})
}

func TestSame(t *testing.T) {
	for _, c := range []struct {
		authorization, key string
		want               parsed
	}{
		{"Bearer T", "T", alone("T")},
		{"Token T", "T", alone("T")},
		{"Bearer ci:T", "ci:T", either("ci", "T")},
		{"Bearer ci:T", "T", exact("ci", "T")},
		{"Bearer T", "ci:T", exact("ci", "T")},
		{"Token a:b", "a:b", alone("a:b")},
		{"Bearer ci:a:b", "a:b", exact("ci", "a:b")},
		{basic("oauth2:T"), "T", named("oauth2", "T")},
		{basic("shop_live_0123456789:T"), "T", exact("shop_live_0123456789", "T")},
		{basic("ci:T"), "ci:T", named("ci", "T")},
		{basic("T:x-oauth-basic"), "T", alone("T")},
		{"Bearer T", "U", malformed},
		{"Bearer ci:T", "web:T", malformed},
		{"Bearer T:x", "T", malformed},
		{"Bearer a:", "b:", malformed},
		{basic("T:"), "U:", malformed},
		{basic("T:"), ":", malformed},
		{"", "", malformed},
		{"", "T", malformed},
		{"Bearer T", "", malformed},
	} {
		got, same := Same(ParseAuthorization([]byte(c.authorization)), ParseAPIKey([]byte(c.key)))
		if got.parsed() != c.want || same != (c.want != malformed) {
			t.Errorf("%q and %q give %+v, %t; want %+v", c.authorization, c.key, got.parsed(), same, c.want)
		}
	}
}

func TestOnlyDecodingAllocates(t *testing.T) {
	for _, value := range []string{"bearer tkd_abc", "Token tkd_abc", "tkd_abc", "ci:secret"} {
		text := []byte(value)
		if n := testing.AllocsPerRun(100, func() { Same(ParseAuthorization(text), ParseAnyForm(text)) }); n != 0 {
			t.Errorf("%q: %v allocations", value, n)
		}
	}
}

func FuzzParse(f *testing.F) {
	for value := range schemes {
		f.Add(value, "tkd_abc")
	}
	f.Fuzz(func(t *testing.T, text, other string) {
		for _, parse := range []func([]byte) Value{ParseAuthorization, ParseAPIKey, ParseAnyForm} {
			value := []byte(text)
			c := parse(value)
			if string(value) != text {
				t.Fatal("the input was changed")
			}
			if bytes.ContainsRune(c.ID, ':') || len(c.ID)+len(c.Secret) > len(text) || !strings.Contains(text, string(c.Whole)) || c.Basic && c.Whole != nil {
				t.Fatalf("got %+v", c.parsed())
			}
		}

		// Two headers count as one only if what is verified is in both.
		a, key := ParseAuthorization([]byte(text)), ParseAPIKey([]byte(other))
		if one, same := Same(a, key); same {
			inAuthorization := bytes.Equal(one.Secret, a.Secret) || a.Basic && bytes.Equal(one.Secret, a.ID)
			if !inAuthorization || !strings.Contains(other, string(one.Secret)) || !strings.Contains(other, string(one.Whole)) {
				t.Fatalf("%q and %q count as %+v", text, other, one.parsed())
			}
		}

		// Whatever net/http takes for a Basic credential reads the same here.
		r := http.Request{Header: http.Header{"Authorization": {text}}}
		if user, password, ok := r.BasicAuth(); ok && user+password != "" {
			expectParse(t, ParseAuthorization, map[string]parsed{text: {id: user, secret: password, basic: true}})
		}

		// The two encoded schemes carry any bytes.
		if text != "" {
			expectParse(t, ParseAuthorization, map[string]parsed{
				basic("ci:" + text): {id: "ci", secret: text, basic: true},
				fmt.Sprint("PBSAPIToken=ci:", strings.ReplaceAll(url.QueryEscape(text), "+", "%20")): exact("ci", text),
			})
		}
	})
}
