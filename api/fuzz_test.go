package api

import (
	"cmp"
	"encoding/json"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/tokend/tokend/api/internal/transport"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

// A guard that parses has understood all that net/url finds in its query.
func FuzzGuard(f *testing.F) {
	f.Add("scope=a,b&scope=c&prefix=cust-&cost=5&meta=plan&address=192.0.2.1&header=X-Key&query=t&challenge=basic&body=json")
	f.Add("a,b;prefix=cust%2F;cost=0;meta=a,b")
	f.Add("cost=3&paid=2")
	f.Fuzz(func(t *testing.T, text string) {
		if g, err := envoySyntax.parse(text); err == nil && (g.request.Repeat || g.hasAddress || len(g.request.Scopes) == 0 && text[0] != '-') {
			t.Fatalf("Envoy's path gives %+v", g)
		}
		g, err := authSyntax.parse(text)
		values, urlErr := url.ParseQuery(text)
		if err != nil || urlErr != nil {
			return
		}
		cost, _ := strconv.ParseInt(cmp.Or(values.Get("cost"), "1"), 10, 64)
		paid, _ := strconv.ParseInt(values.Get("paid"), 10, 64)
		if r := g.request; strings.Join(r.Scopes, ",") != strings.Join(values["scope"], ",") || r.Prefix != values.Get("prefix") ||
			r.Cost.Units() != max(cost-paid, 0) || g.paid != max(cost, paid) || r.Repeat != (values.Get("paid") != "") {
			t.Fatalf("got %+v for %v", g, values)
		}
	})
}

func FuzzFormValue(f *testing.F) {
	f.Add("a=b&token=c+d%2B&token")
	f.Add("token=%zz&a;b")
	f.Fuzz(func(t *testing.T, form string) {
		value, count := formValue([]byte(form), "token")
		values, err := url.ParseQuery(form)
		// net/url also decodes names, and so may find more.
		if found := values["token"]; err == nil && (count > len(found) || count > 0 && !slices.Contains(found, string(value))) {
			t.Fatalf("got %q of %d, and from net/url %q", value, count, found)
		}
	})
}

// No body makes a route accept without the secret, or show one.
func FuzzBodies(f *testing.F) {
	const unknown = "tkd_0123456789AB_0123456789012345678901234567890123456789012345678"
	f.Add(`{"id": "ci", "secret": "§", "scopes": ["a"], "prefix": "c", "cost": 2, "meta": ["b"], "address": "::1"}`)
	f.Add(`{"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": "ci:§"}}`)
	f.Add(`token=§&scope=a`)
	path := f.TempDir() + "/token.shadow"
	rig.Must(f, os.WriteFile(path, []byte(`{"version": 1, "tokens": {"ci": {"hash": "{SHA}AAAAAAAAAAAAAAAAAAAAAAAAAAA=", "scopes": ["a"]}}}`), 0o600))
	store, err := shadow.Open(path, shadow.Options{})
	rig.Must(f, err)
	defer store.Close()
	s := newServer(store, Config{})
	f.Fuzz(func(t *testing.T, body string) {
		for _, path := range []string{"/v1/verify", "/v1/introspect", "/v1/tokenreview/a"} {
			var reply transport.Reply
			handler{s}.Serve(t.Context(), &transport.Request{
				Role: transport.Local, Method: []byte("POST"), Path: []byte(path), Body: []byte(strings.ReplaceAll(body, "§", unknown)),
			}, &reply)
			text := string(reply.Body)
			if reply.Status >= 500 || !json.Valid(reply.Body) || strings.Contains(text, ":true") || strings.Contains(text, unknown[17:37]) {
				t.Fatalf("%s answers %d %s", path, reply.Status, text)
			}
		}
	})
}
