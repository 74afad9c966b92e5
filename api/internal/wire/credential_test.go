package wire

import (
	"bytes"
	"encoding/base64"
	"net/http"
	"net/url"
	"runtime"
	"strings"
	"testing"
)

func basic(pair string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(pair)) }

// An empty secret means that the value is refused.
type parseCase struct{ value, id, secret string }

var authorizations = []parseCase{
	{"Bearer tkd_abc", "", "tkd_abc"},
	{"bEARER tkd_abc", "", "tkd_abc"},
	{" Bearer   tkd_abc \t", "", "tkd_abc"},
	{"Bearer ci:a:b:", "ci", "a:b:"},
	{"Bearer build bot:two words", "build bot", "two words"},
	{"Bearer :tkd_abc", "", "tkd_abc"},
	{"Bearer ci:100%25==", "ci", "100%25=="},
	{basic("ci:a:b"), "ci", "a:b"},
	{basic(":tkd_abc"), "", "tkd_abc"},
	{basic("zoë: caf\xe9 "), "zoë", " caf\xe9 "},
	{"BASIC Y2k6eA==", "ci", "x"},
	{"PBSAPIToken=root@pam!sync:0f-3a", "root@pam!sync", "0f-3a"},
	{"pbsapitoken root@pam!sync:0f-3a", "root@pam!sync", "0f-3a"},
	{"PBSAPIToken=a%40b:c%3Ad+e%e9", "a%40b", "c:d+e\xe9"},

	{value: ""},
	{value: "tkd_abc"},
	{value: "Bearer"},
	{value: "Bearer  "},
	{value: "Bearer ci:"},
	{value: "Bearer=tkd_abc"},
	{value: "Bearer\ttkd_abc"},
	{value: "Bearertkd_abc"},
	{value: "Digest ci:x"},
	{value: "Basic=Y2k6eA=="},
	{value: "Basic Y2k6eA"},
	{value: "Basic Y2k6eA==, Basic Y2k6eA=="},
	{value: "Basic ci:x"},
	{value: "Ba\u017fic Y2k6eA=="},
	{value: basic("tkd_abc")},
	{value: basic("ci:")},
	{value: "PBSAPIToken=tkd_abc"},
	{value: "PBSAPIToken=ci:"},
	{value: "PBSAPIToken=ci:100%"},
	{value: "PBSAPITo\u212aen=ci:x"},
}

var apiKeys = []parseCase{
	{"tkd_abc", "", "tkd_abc"},
	{" ci:a:b\t", "ci", "a:b"},
	{":tkd_abc", "", "tkd_abc"},
	{value: ""},
	{value: " "},
	{value: ":"},
	{value: "ci:"},
}

func TestParse(t *testing.T) {
	run := func(parse func([]byte) ([]byte, []byte, bool), cases []parseCase) {
		for _, want := range cases {
			id, secret, ok := parse([]byte(want.value))
			if string(id) != want.id || string(secret) != want.secret || ok != (want.secret != "") {
				t.Errorf("%q gives %q, %q, %t; want %q, %q", want.value, id, secret, ok, want.id, want.secret)
			}
		}
	}
	run(ParseAuthorization, authorizations)
	run(ParseAPIKey, apiKeys)
}

func TestBearerAndAPIKeyDoNotAllocate(t *testing.T) {
	bearer, key := []byte("bearer tkd_abc"), []byte("ci:secret")
	allocations := testing.AllocsPerRun(100, func() {
		_, _, bearerOK := ParseAuthorization(bearer)
		_, _, keyOK := ParseAPIKey(key)
		if !bearerOK || !keyOK {
			t.Fatal("refused")
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func FuzzParse(f *testing.F) {
	for _, c := range append(authorizations, apiKeys...) {
		f.Add(c.value)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, parse := range []func([]byte) ([]byte, []byte, bool){ParseAuthorization, ParseAPIKey} {
			value := []byte(text)
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			id, secret, ok := parse(value)
			runtime.ReadMemStats(&after)
			if used := after.TotalAlloc - before.TotalAlloc; used > 1<<20+4*uint64(len(text)) {
				t.Fatalf("allocated %d bytes for %d", used, len(text))
			}
			if string(value) != text {
				t.Fatal("the input was changed")
			}
			if ok != (len(secret) > 0) || !ok && len(id) > 0 || bytes.ContainsRune(id, ':') {
				t.Fatalf("got %q, %q, %t", id, secret, ok)
			}
		}

		// Whatever net/http takes for a Basic credential reads the same here.
		r := http.Request{Header: http.Header{"Authorization": {text}}}
		if user, password, ok := r.BasicAuth(); ok && password != "" {
			mustParse(t, text, user, password)
		}

		// The two encoded schemes carry any bytes.
		if text != "" {
			mustParse(t, basic("ci:"+text), "ci", text)
			mustParse(t, "PBSAPIToken=ci:"+strings.ReplaceAll(url.QueryEscape(text), "+", "%20"), "ci", text)
		}
	})
}

func mustParse(t *testing.T, value, wantID, wantSecret string) {
	t.Helper()
	if id, secret, _ := ParseAuthorization([]byte(value)); string(id) != wantID || string(secret) != wantSecret {
		t.Fatalf("%q gives %q, %q; want %q, %q", value, id, secret, wantID, wantSecret)
	}
}
