package api_test

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

func readAll(t *testing.T, c net.Conn) string {
	t.Helper()
	must(t, c.SetReadDeadline(time.Now().Add(time.Minute)))
	reply, err := io.ReadAll(c)
	must(t, err)
	return string(reply)
}

func TestSaslauthdSaysNoOnlyWhereRetryingCannotHelp(t *testing.T) {
	d := newDaemon(t)
	smtp := []string{"smtp"}
	token := d.Create("ann", "smtp")
	realmOnly := d.Create("@example.org", "smtp")
	limited := d.Put(shadow.Token{ID: "limited", Scopes: smtp, Rate: shadow.Rate{Requests: 1, Per: 24 * time.Hour}}, "")
	d.Put(shadow.Token{ID: "bob", Scopes: smtp}, "short")
	mux := filepath.Join(d.Dir, "mux")
	d.serve(api.Config{SaslauthdSocket: mux, Verifier: verifycache.Options{GuessRate: 1}})
	const temporary = ""
	want := func(reply, login, password, realm string) {
		t.Helper()
		if got := exchangeAll(t, mux, counted(login, password, "smtp", realm)); got != counted(reply) {
			t.Errorf("%q in %q: got %q, want %q", login, realm, got, reply)
		}
	}

	want("OK", "ann", token, "")
	want("NO invalid", "ann", "wrong", "")
	want("NO invalid", "", token, "")
	want("NO invalid", "", realmOnly, "example.org")

	want("OK", "limited", limited, "")
	want(temporary, "limited", limited, "")

	for guess := 0; exchangeAll(t, mux, counted("bob", fmt.Sprint("guess", guess), "smtp", "")) != counted(temporary); guess++ {
		if guess == 1000 {
			t.Fatal("a spent guess budget is no temporary failure")
		}
	}
	must(t, d.Write("{"))
	want(temporary, "ann", token, "")
}

func tokenReview(target, version, token string) string {
	const form = `{"kind": "TokenReview", "apiVersion": "authentication.k8s.io/%s", "metadata": {"creationTimestamp": null},
		"spec": {"token": %q, "audiences": ["https://kubernetes.default.svc"]}, "status": {"user": {}}}`
	return rig.Post("/v1/tokenreview/"+target, fmt.Sprintf(form, version, token))
}

func TestIntrospection(t *testing.T) {
	d := newDaemon(t)
	d.putOwner(shadow.Token{ID: "acme"})
	token := d.Put(shadow.Token{ID: "ci", Owner: "acme", Scopes: []string{"a", "b"}, Expires: time.Unix(4e9, 0)}, "")
	away := d.Put(shadow.Token{ID: "away", CIDRs: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0")}}, "")
	d.Put(shadow.Token{ID: "ann"}, "a+b c&d")
	d.serve(api.Config{ClientAddressHeader: "X-Forwarded-For"})
	const active, inactive = `{"active":true,"sub":"ci","username":"ci","scope":"a b","owner":"acme","exp":4000000000}`, `{"active":false}`

	for _, c := range [][3]string{
		{"", "token=T", active}, {"?scope=a&prefix=c", "token=T&scope=b+a", active}, {"", "scope=&token=T", active},
		{"", "token_type_hint=access_token&client_id=&client_secret=%zz;&token=T", active},
		{"", "token=ann%3Aa%2Bb+c%26d", `{"active":true,"sub":"ann","username":"ann","scope":""}`},
		{"?scope=c", "token=T&scope=a", inactive}, {"?scope=a", "token=T&scope=a%20c", inactive}, {"?prefix=x", "token=T", inactive},
		{"?scope=a", "token=T", active}, {"", "token=", inactive}, {"", "token=T%", inactive}, {"", "token=" + away, inactive},
	} {
		form := strings.Replace(c[1], "=T", "="+token, 1)
		if got := d.Expect(200, rig.Post("/v1/introspect"+c[0], form, bearer(token), "X-Forwarded-For: 192.0.2.1")).Body; got != c[2]+"\n" {
			t.Errorf("%s with %s: got %s, want %s", c[0], c[1], got, c[2])
		}
	}
	for _, form := range []string{"", `{"token": "a"}`, "token=a&token=a", "token=a&scope=c&scope=", "token=a&scope=%zz"} {
		d.ExpectProblem(400, "form", rig.Post("/v1/introspect", form))
	}
	d.Expect(401, request("GET /v1/auth?cost=0")) // a query that another route has taken
	for _, query := range []string{"cost=0", "scopes=a", "token=a", "scope="} {
		d.ExpectProblem(400, "parameter", rig.Post("/v1/introspect?"+query, "token="+token))
	}
}

func TestTokenReview(t *testing.T) {
	d := newDaemon(t)
	token := d.Create("ci", "k8s", "system:masters")
	d.serve(api.Config{})
	const user = `"authenticated":true,"user":{"username":"tokend:ci","groups":["tokend:k8s","tokend:system:masters"]}`

	for _, version := range []string{"v1", "v1beta1"} {
		for target, status := range map[string]string{
			"k8s": user, "k8s?timeout=30s": user, "k8s;prefix=c": user, "k8s,other": `"authenticated":false`,
		} {
			want := `{"apiVersion":"authentication.k8s.io/` + version + `","kind":"TokenReview","status":{` + status + "}}\n"
			if got := d.Expect(200, tokenReview(target, version, token)).Body; got != want {
				t.Errorf("%s:\n got %swant %s", target, got, want)
			}
		}
	}
	for target, cause := range map[string]string{"": "empty", "-": "needs a scope", "-;prefix=c": "needs a scope", "k8s/": "SCOPES", "?scope=k8s": "empty"} {
		d.ExpectProblem(400, cause, tokenReview(target, "v1", token))
	}
	d.ExpectProblem(400, "v1beta1", tokenReview("k8s", "v2", token))
	d.ExpectProblem(400, "not valid JSON", rig.Post("/v1/tokenreview/k8s", "{"))
}

func TestEveryReasonInEveryProtocol(t *testing.T) {
	d := newDaemon(t)
	scopes, spent := []string{"smtp", "read"}, shadow.Rate{Requests: 1, Per: day}
	tokens := map[string]string{}
	for _, token := range []shadow.Token{
		{ID: "accepted"}, {ID: "invalid"}, {ID: "unavailable"}, {ID: "disabled", Disabled: true}, {ID: "expired", Expires: time.Unix(1e9, 0)},
		{ID: "address", CIDRs: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}}, {ID: "rate", Rate: spent},
		{ID: "quota", Quota: shadow.Quota{Limit: 1, Period: shadow.Total}},
	} {
		token.ID, token.Scopes = "user-"+token.ID, scopes
		tokens[token.ID] = d.Put(token, "")
	}
	tokens["user-scope"], tokens["user-invalid"] = d.Create("user-scope", "read"), forge(tokens["user-invalid"])
	d.Put(shadow.Token{ID: "user-busy", Scopes: scopes}, "short")
	mux := filepath.Join(d.Dir, "mux")
	d.serve(api.Config{SaslauthdSocket: mux, StateDir: d.StateDir, Verifier: verifycache.Options{GuessRate: 1}})
	d.Expect(200, auth(tokens["user-rate"]))
	d.Expect(200, auth(tokens["user-quota"]))
	c := d.client()

	// Each protocol says "yes", "no" or "later", and shows all that it replied.
	overHTTP := func(text, yes string) (answer, shown string) {
		reply, err := d.Ask(text)
		must(t, err)
		answer = map[int]string{200: "no", 401: "no", 403: "no", 429: "later", 503: "later"}[reply.Status]
		if shown = fmt.Sprint(reply.Header, reply.Body); reply.Status == 200 && strings.Contains(shown, yes) {
			answer = "yes"
		}
		return answer, shown
	}
	protocols := map[string]func(id, token string) (answer, shown string){
		"auth": func(id, token string) (string, string) {
			return overHTTP(request("GET /v1/auth?scope=smtp&body=json", bearer(id+":"+token)), "X-Token-Id")
		},
		"query": func(id, token string) (string, string) {
			return overHTTP(request("GET /v1/auth?scope=smtp&query=t", "X-Forwarded-Uri: /?t="+id+":"+token), "X-Token-Id")
		},
		"envoy": func(id, token string) (string, string) {
			return overHTTP(request("GET /v1/envoy/smtp/", bearer(id+":"+token)), "X-Token-Id")
		},
		"verify": func(id, token string) (string, string) {
			return overHTTP(rig.Post("/v1/verify", fmt.Sprintf(`{"id": %q, "secret": %q, "scopes": ["smtp"]}`, id, token)), `"valid":true`)
		},
		"introspect": func(id, token string) (string, string) {
			return overHTTP(rig.Post("/v1/introspect?scope=smtp", "token="+id+":"+token), `"active":true`)
		},
		"tokenreview": func(id, token string) (string, string) {
			return overHTTP(tokenReview("smtp", "v1", id+":"+token), `"authenticated":true`)
		},
		"saslauthd": func(id, token string) (string, string) {
			reply := d.askSaslauthd(mux, id, token, "smtp")
			word, _, _ := strings.Cut(reply, " ")
			return map[string]string{"OK": "yes", "NO": "no", "": "later"}[word], reply
		},
		"middleware": func(id, token string) (string, string) {
			w := throughMiddleware(c.Require("smtp"), bearer(id+":"+token))
			return map[int]string{200: "yes", 401: "no", 403: "no", 429: "later", 503: "later"}[w.Code], fmt.Sprint(w.Header(), w.Body)
		},
		"client": func(id, token string) (string, string) {
			identity, err := c.Verify(t.Context(), id, token, "smtp")
			if err == nil {
				return "yes", ""
			}
			return map[bool]string{true: "no", false: "later"}[errors.As(err, new(*client.RefusedError))], fmt.Sprint(identity, err)
		},
	}

	for _, want := range [][2]string{
		{"accepted", "yes"}, {"invalid", "no"}, {"disabled", "no"}, {"expired", "no"}, {"address", "no"}, {"scope", "no"},
		{"rate", "later"}, {"quota", "later"}, {"busy", "later"}, {"unavailable", "later"},
	} {
		reason, id := want[0], "user-"+want[0]
		if reason == "unavailable" {
			must(t, d.Write("{"))
		}
		counted := func() float64 { return d.MustMetrics()[`tokend_verdicts_total{reason="`+reason+`"}`] }
		for name, ask := range protocols {
			before := counted()
			answer, shown := ask(id, cmp.Or(tokens[id], "guess"+name))
			// The guess budget refills, so only new guesses can keep it spent.
			for i := 0; reason == "busy" && counted() == before && i < 1000; i++ {
				answer, shown = ask(id, fmt.Sprint("guess", name, i))
			}
			if answer != want[1] || counted() != before+1 || answer != "yes" && strings.Contains(shown, "user-") {
				t.Errorf("%s says %q for %s, want %q: %s", name, answer, reason, want[1], shown)
			}
		}
	}
}
