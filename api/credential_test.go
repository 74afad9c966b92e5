package api_test

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

func (d *daemon) createForeign(id, token string) string {
	d.T.Helper()
	hash, err := shadow.ParseHash(fmt.Sprintf("$foreign-sha256$%x", sha256.Sum256([]byte(token))))
	must(d.T, err)
	d.Edit(func(draft *shadow.Draft) error {
		_, err := draft.Put(shadow.Token{ID: id, Current: shadow.Credential{Hash: hash}})
		return err
	})
	return token
}

// throughMiddleware returns the reply of a guarded handler, which puts the id in X-Token-Id.
func throughMiddleware(guard func(http.Handler) http.Handler, headers ...string) *httptest.ResponseRecorder {
	r, w := httptest.NewRequest("GET", "/", nil), httptest.NewRecorder()
	for _, line := range headers {
		name, value, _ := strings.Cut(line, ":")
		r.Header.Add(name, strings.TrimSpace(value))
	}
	guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		identity, _ := client.FromContext(r.Context())
		w.Header().Set("X-Token-Id", identity.ID)
	})).ServeHTTP(w, r)
	return w
}

// wantID checks that the routes for proxies and the middleware all accept headers
// as id, or all refuse them if id is empty. named is the option "header", if any.
func (d *daemon) wantID(id, named string, headers ...string) {
	d.T.Helper()
	status, targets := 200, []string{"/v1/auth", "/v1/envoy/-/?header=Cookie"}
	if id == "" {
		status = 401
	}
	if named != "" {
		targets = []string{"/v1/auth?header=" + named}
	}
	for _, target := range targets {
		if got := d.Expect(status, request("GET "+target, headers...)).Header.Get("X-Token-Id"); got != id {
			d.T.Errorf("%s, %q: accepted as %q, want %q", target, headers, got, id)
		}
	}
	w := throughMiddleware(d.client().RequireWith(client.RequireOptions{Header: named}), headers...)
	if got := w.Header().Get("X-Token-Id"); w.Code != status || got != id {
		d.T.Errorf("the middleware, %q: %d as %q, want %d as %q", headers, w.Code, got, status, id)
	}
}

func TestFormsThatClientsSend(t *testing.T) {
	d := newDaemon(t)
	tokens := map[string]string{
		"ci":     d.Create("ci"),
		"shop":   d.createForeign("shop", "shop_live_0123456789abcdef0123456789abcdef"),
		"base64": d.createForeign("base64", "c2hvcF9saXZlXzAxMjM0NTY3ODlhYmNkZQ+/=="),
		"colons": d.createForeign("colons", "ci:0123456789abcdef:0123456789abcdef:"),
	}
	other := d.Create("other")
	d.serve(api.Config{})

	for id, token := range tokens {
		authorizations := []string{
			bearer(token), bearer(id + ":" + token), basic(id + ":" + token), basic(":" + token),
			"Authorization: " + token, "Authorization: Token " + token, "Authorization: api-key " + token,
			"Authorization: PBSAPIToken=" + id + ":" + token,
		}
		for _, name := range strings.Fields("oauth2 x-access-token x-token-auth gitlab-ci-token __token__ token git api apikey") {
			authorizations = append(authorizations, basic(name+":"+token))
		}
		if id != "colons" { // a name cannot hold one
			authorizations = append(authorizations, basic(token+":"), basic(token+":x-oauth-basic"))
		}
		for _, header := range authorizations {
			d.wantID(id, "", header)
			d.wantID(id, "", header, "X-Api-Key: "+token)
			d.wantID("", "", header, "X-Api-Key: "+other)
			d.wantID(id, "authorization", header, "X-Api-Key: "+other)
			d.wantID(id, "Private-Token", strings.Replace(header, "Authorization", "private-token", 1), bearer(other))
		}
		d.wantID(id, "", "X-Api-Key: "+token)
		d.wantID(id, "X-Api-Key", "X-Api-Key: "+id+":"+token, bearer("the.services.jwt"))
		d.wantID("", "X-Api-Key", bearer(token))
		d.wantID("", "X-Api-Key", "X-Api-Key: "+token, "X-Api-Key: "+token)

		// A service behind the proxy may trust the name.
		for _, header := range []string{basic("other:" + token), basic("admin:" + token), bearer("oauth2:" + token), "Authorization: Token " + id + ":" + token} {
			d.wantID("", "", header)
			d.wantID("", "", header, "X-Api-Key: "+token)
		}
		d.wantID("", "", bearer(fmt.Sprintf("%x", sha256.Sum256([]byte(token)))))

		// /v1/verify keeps its exact check of the id.
		for name, status := range map[string]int{"": 200, id: 200, "oauth2": 401, "other": 401} {
			d.Expect(status, rig.Post("/v1/verify", fmt.Sprintf(`{"id": %q, "secret": %q}`, name, token)))
		}
		for _, secret := range []string{"x-oauth-basic", "\xff"} {
			if identity, err := d.client().Verify(t.Context(), token, secret); err == nil {
				t.Errorf("Verify took its id for the token of %s", identity.ID)
			}
		}
	}
}

func TestChosenSecretNeedsItsID(t *testing.T) {
	d := newDaemon(t)
	secret := d.Put(shadow.Token{ID: "build bot"}, "two words")
	d.serve(api.Config{})
	d.wantID("build bot", "X-Key", "X-Key: build bot:"+secret)
	d.wantID("build bot", "", bearer("build bot:"+secret), "X-Api-Key: build bot:"+secret)
	for _, header := range []string{basic("oauth2:" + secret), basic(secret + ":"), "Authorization: Token " + secret, "Authorization: build bot:" + secret} {
		d.wantID("", "", header)
	}
}

func TestRefusalHasABodyOnlyOnRequest(t *testing.T) {
	d := newDaemon(t)
	token := bearer(d.Create("ci"))
	d.serve(api.Config{})
	for text, want := range map[string]string{
		request("GET /v1/auth?body=json&scope=a", token):         `{"error":"scope"}` + "\n",
		request("GET /v1/envoy/-/", "X-Token-Body: json"):        `{"error":"invalid"}` + "\n",
		request("GET /v1/auth?body=json", token):                 "",
		request("GET /v1/auth", "Accept: application/json"):      "",
		request("GET /v1/envoy/-/?body=json", "X-Token-Body: x"): "",
	} {
		if reply, err := d.Ask(text); err != nil || reply.Body != want {
			t.Errorf("%q: got %q, %v", text, reply.Body, err)
		}
	}
}

func TestTokenInTheStoreAsAnIDOrScopeIsNotLogged(t *testing.T) {
	d := newDaemon(t)
	token := string(secret.Generate())
	must(t, d.Write(fmt.Sprintf(`{"version": 1, "tokens": {%[1]q: {"hash": "{SHA}qvTGHdzF6KLavt4PO0gs2a6pQ00=", "scopes": [%[1]q]}}}`, token)))
	d.serve(api.Config{})
	d.Expect(401, request("GET /v1/auth?scope="+token, basic(token+":wrong")))
	if d.AwaitLog("reason=invalid id="); strings.Contains(d.Log(), token[17:]) {
		t.Errorf("the token is in the log:\n%s", d.Log())
	}
}

// The scopes must fit the request to the daemon, and the headers of its reply.
func TestThousandsOfScopes(t *testing.T) {
	d := newDaemon(t)
	held := make([]string, 100_000)
	for i := range held {
		held[i] = fmt.Sprint("s", i)
	}
	token := bearer(d.Create("ci", held...))
	d.serve(api.Config{})
	c, asked := d.client(), held[len(held)-6000:]
	for last, status := range map[string]int{"s0": 200, "lacking": 403} {
		inner := c.Require(append(asked, last)...)
		nested := func(next http.Handler) http.Handler { return c.Require()(inner(next)) }
		if alone, both := throughMiddleware(inner, token), throughMiddleware(nested, token); alone.Code != status || both.Code != status {
			t.Errorf("got %d, and nested %d, want %d", alone.Code, both.Code, status)
		}
	}
}
