//go:build integration

package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// wantChargedOnce has a token with a quota of exactly 100 requests, at cost each, ask for
// each of targets in turn. Its rate allows no more than that either.
func (s *stack) wantChargedOnce(id string, cost int, targets ...string) {
	s.T.Helper()
	token := s.Must("create", id, "--scope", "admin", "--rate", "100/d", "--quota", fmt.Sprint(100*cost, "/total"))
	for i := range 100 {
		target := targets[i%len(targets)]
		if r := s.proxy.get(s.T, target, bearer(token)); r.status != 200 {
			s.T.Fatalf("request %d, for %s, got %d: %s", i+1, target, r.status, r.body)
		}
	}
	s.Must("set", id, "--rate", "none")
	s.wantRefused(s.proxy.get(s.T, targets[0], bearer(token)), 429, "quota")
}

func TestServiceLearnsTheOwnerAndTheChosenMeta(t *testing.T) {
	each(t, allConfigs, func(t *testing.T, c config) {
		s := newStack(t, c, c.withQuery("meta=plan")...)
		// The value holds what a proxy's configuration language would expand.
		const plan = `{env.HOME} $host %[src]`
		s.Must("owner", "set", "acme", "--meta", `{"plan": "`+plan+`", "card": 4242}`)
		owned := s.Must("create", "owned", "--owner", "acme")
		for _, want := range []struct{ token, id, owner, meta string }{
			{owned, "owned", "acme", `{"plan":"` + plan + `"}`},
			{s.plain, "plain", "-", "{}"},
		} {
			v := s.wantForwarded(s.proxy.get(t, "/", append(forgedIdentity('-', '-'), bearer(want.token))...), want.id,
				"-")
			if v.header.Get("X-Token-Owner") != want.owner ||
				!slices.Equal(v.header["X-Token-Meta"], []string{want.meta}) {
				t.Errorf("want the owner %q and the meta %s, but the service saw %v", want.owner, want.meta, v.header)
			}
		}
	})
}

func TestProxiedRequestIsChargedOnce(t *testing.T) {
	through(t, allConfigs, func(t *testing.T, s *stack) {
		s.setService(whoami)
		s.wantChargedOnce("metered", 1, "/", "/admin", "/?paid=1&cost=0")
	})
}

// nginx runs a location's guard again after each internal redirect.
func TestNginxRedirectIsChargedOnce(t *testing.T) {
	each(t, only(allConfigs, "nginx"), func(t *testing.T, c config) {
		s := newStackWithoutProxy(t, c)
		s.setService(whoami)
		s.startNginxWith(fmt.Sprintf(`
			root %s;
			location /docs/    { index index.html; }
			location /app/     { try_files $uri /docs/; }
			location /named/   { try_files $uri @service; }
			location @service  { proxy_pass http://%s; }
			location /staff/   { auth_request /_tokend/scope=admin; }
			location /to-staff { try_files $uri /staff/index.html; }
			location /dear/    { auth_request /_tokend/cost=5; }
			location /to-dear  { try_files $uri /dear/; }
		`, s.writeSite("docs/index.html", "staff/index.html", "dear/index.html"), s.serviceAddress))

		s.wantChargedOnce("usual", 1, "/docs/", "/app/missing", "/named/missing", "/staff/", "/to-staff")
		s.wantChargedOnce("dear", 5, "/dear/", "/to-dear")

		s.wantRefused(s.proxy.get(t, "/to-staff", bearer(s.plain)), 403, "scope")
		if got := s.proxy.get(t, "/named/missing", bearer(s.plain)).want(t, 200).body; got != "plain" {
			t.Errorf("after a redirect, the service saw the id %q", got)
		}

		// A client cannot say that it has paid.
		once := bearer(s.Must("create", "once", "--quota", "1/total"))
		s.proxy.get(t, "/docs/", once).want(t, 200)
		s.wantRefused(s.proxy.get(t, "/docs/?paid=1", once, "X-Token-Paid: 1"), 429, "quota")

		must(t, s.daemon.Stop())
		usage := s.Must("usage", "--csv")
		if !strings.Contains(usage, "usual,,100,100,1") || !strings.Contains(usage, "dear,,100,500,1") {
			t.Errorf("the bill is\n%s", usage)
		}
	})
}

// To nginx a rewritten URL is an internal one, though the client chose it.
func TestClientCannotWriteTheGuardsQueryThroughARewrite(t *testing.T) {
	each(t, only(allConfigs, "nginx"), func(t *testing.T, c config) {
		s := newStackWithoutProxy(t, c)
		s.startNginxWith("location /api/ { rewrite ^/api(.*) $1 last; }")
		token := bearer(s.Must("create", "noted", "--meta", `{"card": 4242}`))
		s.wantForwarded(s.proxy.get(t, "/api/x", token), "noted", "-")
		if r := s.wantBlocked(s.proxy.get(t, "/api/_tokend/meta=card", token), 403); r.header["X-Token-Meta"] != nil {
			t.Errorf("the client got %v", r.header)
		}
	})
}

func TestCaddysIndexPageIsChargedOnce(t *testing.T) {
	each(t, only(shortConfigs, "caddy", "caddy-debian"), func(t *testing.T, c config) {
		s := newStackWithoutProxy(t, c)
		const last = "\t\treverse_proxy "
		s.startProxy(last, fmt.Sprintf("root * %s\ntry_files {path} {path}/ /docs/\nfile_server\n%s",
			s.writeSite("docs/index.html"), last))
		s.wantChargedOnce("metered", 1, "/docs/", "/app/missing")
	})
}
