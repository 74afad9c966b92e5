//go:build integration

package integration

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
)

func TestProxyVerdicts(t *testing.T) {
	through(t, allConfigs, func(t *testing.T, s *stack) {
		for _, credential := range []string{
			bearer(s.plain), basic("plain", s.plain), "X-Api-Key: " + s.plain,
			"Authorization: PBSAPIToken=plain:" + s.plain,
		} {
			v := s.wantForwarded(s.proxy.get(t, "/reports", credential), "plain", "-")
			if v.cgi("X_TOKEN_META") != nil {
				t.Errorf("no meta was asked for, but the service saw %v", v.header)
			}
		}

		for _, headers := range [][]string{
			nil, {bearer("wrong")}, {bearer(s.Must("generate"))}, {basic("root", s.plain)},
			{bearer(s.admin), "X-Api-Key: " + s.plain},
		} {
			// The refusal is JSON whatever the path's extension.
			for _, target := range []string{"/", "/admin/index.html"} {
				r := s.wantRefused(s.proxy.get(t, target, headers...), 401, "invalid")
				if got := r.header.Values("WWW-Authenticate"); len(got) != 1 || got[0] != `Bearer realm="tokend"` {
					t.Errorf("the challenge is %q", got)
				}
			}
		}
		s.wantBlocked(s.proxy.get(t, "/", bearer(s.plain), bearer(s.admin)), 400, 401)
		s.wantBlocked(s.proxy.get(t, "/", "X-Api-Key: "+s.plain, "X-Api-Key: "+s.admin), 401)

		s.Must("disable", "plain")
		s.wantRefused(s.proxy.send(t, "POST", "/reports", "x", bearer(s.plain), contentLength("x")), 401, "disabled")
		s.Must("enable", "plain")
		s.wantForwarded(s.proxy.get(t, "/reports", bearer(s.plain)), "plain", "-")

		s.Must("revoke", "plain")
		s.wantRefused(s.proxy.get(t, "/reports", bearer(s.plain)), 401, "invalid")
		s.wantForwarded(s.proxy.get(t, "/reports", bearer(s.admin)), "root", "admin read")

		// The service's own refusals are not rewritten.
		for _, status := range []int{401, 403, 500} {
			s.setService(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "from the service", status) })
			if body := s.proxy.get(t, "/", bearer(s.admin)).want(t, status).body; body != "from the service\n" {
				t.Errorf("the service's %d became %q", status, body)
			}
		}
	})
}

func TestShortExamplesPassAnyPath(t *testing.T) {
	through(t, shortConfigs, func(t *testing.T, s *stack) {
		for _, target := range []string{
			"/@corp%2fx", "/v1/models/org%2Fname", "/a;b=c", "/100%25?q=a%2fb+c", "/admin", "/public/",
		} {
			// Traefik writes %2f as %2F.
			v := s.wantForwarded(s.proxy.get(t, target, bearer(s.plain)), "plain", "-")
			if !strings.EqualFold(v.target, target) {
				t.Errorf("%s arrived as %s", target, v.target)
			}
			s.wantBlocked(s.proxy.get(t, target), 401)
		}
	})
}

func TestPathRules(t *testing.T) {
	through(t, pathConfigs, func(t *testing.T, s *stack) {
		s.wantForwarded(s.proxy.get(t, "/public/logo.png"), "", "")
		s.wantForwarded(s.proxy.get(t, "/public/logo.png", bearer(s.plain), "X-Api-Key: "+s.plain), "", "")
		s.wantRefused(s.proxy.get(t, "/admin/users", bearer(s.plain)), 403, "scope")
		s.wantForwarded(s.proxy.get(t, "/admin/users", bearer(s.admin)), "root", "admin read")
		s.wantBlocked(s.proxy.get(t, "/public/..;/admin"), 400)

		must(t, s.daemon.Stop())
		s.wantForwarded(s.proxy.get(t, "/public/"), "", "")
	})
}

func TestProxyFailsClosed(t *testing.T) {
	through(t, allConfigs, func(t *testing.T, s *stack) {
		s.wantForwarded(s.proxy.get(t, "/", bearer(s.plain)), "plain", "-")

		must(t, s.daemon.Stop())
		for _, target := range []string{"/", "/admin"} {
			switch r := s.proxy.get(t, target, bearer(s.admin)); s.config.program {
			case "nginx", "haproxy":
				s.wantRefused(r, 503, "unavailable")
			case "traefik":
				s.wantBlocked(r, 500)
			default:
				s.wantRefused(r, 502, "unavailable")
			}
		}

		s.StartDaemon(s.flags...)
		s.wantForwarded(s.proxy.get(t, "/", bearer(s.plain)), "plain", "-")

		s.exhaustGuessBudget(func(id, secret string) bool {
			r := s.wantBlocked(s.proxy.get(t, "/", basic(id, secret)), 401, 429)
			if r.status == 429 && s.wantRefused(r, 429, "busy").header.Get("Retry-After") != "1" {
				t.Errorf("busy, with the headers %v", r.header)
			}
			return r.status == 429
		})

		s.breakStore()
		s.wantRefused(s.proxy.get(t, "/", bearer(s.plain)), 503, "unavailable")
		s.wantBlocked(s.proxy.send(t, "POST", "/admin", "x", bearer(s.admin), contentLength("x")), 503)
	})
}

func TestProxyPassesLargeRequests(t *testing.T) {
	through(t, allConfigs, func(t *testing.T, s *stack) {
		upload := strings.Repeat("0123456789", 1<<20)
		chunked := fmt.Sprintf("%x\r\n%s\r\n0\r\n\r\n", len(upload), upload)
		for framing, body := range map[string]string{
			contentLength(upload): upload, "Transfer-Encoding: chunked": chunked,
		} {
			v := s.wantForwarded(s.proxy.send(t, "PUT", "/admin/backup", body, bearer(s.admin), framing), "root",
				"admin read")
			if v.body != upload {
				t.Errorf("%s: %d bytes of %d arrived", framing, len(v.body), len(upload))
			}
		}

		cookie := "session=" + strings.Repeat("c", 7<<10)
		v := s.wantForwarded(s.proxy.get(t, "/", bearer(s.plain), "Cookie: "+cookie), "plain", "-")
		if v.header.Get("Cookie") != cookie {
			t.Error("the cookie did not arrive")
		}
	})
}

// The largest reply that tokend gives must fit in each proxy's buffer.
func TestProxyPassesTheMostScopes(t *testing.T) {
	scopes := make([]string, 160)
	for i := range scopes {
		scopes[i] = fmt.Sprintf("scope-%043d", i)
	}
	scopes[159] += "9" // 8,000 bytes in all, with the spaces
	each(t, allConfigs, func(t *testing.T, c config) {
		s := newStack(t, c, c.withQuery("meta=note")...)
		id := strings.Repeat("i", 255)
		meta := `{"note": "` + strings.Repeat("n", 2000) + `"}`
		token := s.Must("create", id, "--scope", strings.Join(scopes, ","), "--meta", meta)
		// The client's own headers and body must leave room for them in the proxy's buffer.
		padding, upload := "X-Padding: "+strings.Repeat("p", 7000), strings.Repeat("u", 100_000)
		for body, headers := range map[string][]string{"": {padding, padding}, upload: {contentLength(upload)}} {
			r := s.proxy.send(t, "POST", "/", body, append(headers, bearer(token))...)
			v := s.wantForwarded(r, id, strings.Join(scopes, " "))
			if got := v.header.Get("X-Token-Meta"); got != strings.ReplaceAll(meta, " ", "") {
				t.Errorf("the service got %d bytes of meta", len(got))
			}
		}
	})
}

func TestHAProxyForwardsAWholeIdentityOrNothing(t *testing.T) {
	s := newStack(t, config{"haproxy", "haproxy.cfg"},
		"body=json", "body=json&meta=note", "tune.maxrewrite 12288", "tune.maxrewrite 1024")
	token := s.Must("create", "noted", "--meta", `{"note": "`+strings.Repeat("n", 2000)+`"}`)
	s.wantBlocked(s.proxy.get(t, "/", bearer(token), "X-Padding: "+strings.Repeat("p", 31_000)), 500)
}

// nginx passes these headers on to tokend, where the other proxies drop or refuse them.
func TestOddHeaderThroughNginxGetsAVerdict(t *testing.T) {
	each(t, only(shortConfigs, "nginx"), func(t *testing.T, c config) {
		// A service written in Go would refuse them itself, so nginx serves a file.
		s := newStackWithoutProxy(t, c)
		s.startNginxWith("location = /file { alias " + s.WriteFile("file", "served") + "; }")
		for _, odd := range []string{"Trailer: Content-Length", "X-Note: a\x01b", "Cookie: a=\x7f"} {
			s.proxy.get(t, "/file", odd, bearer(s.plain)).want(t, 200)
			s.wantRefused(s.proxy.get(t, "/file", odd, bearer("wrong")), 401, "invalid")
		}
	})
}

// An id may hold what a proxy's configuration language would expand.
func TestProxyKeepsIDsAsText(t *testing.T) {
	through(t, allConfigs, func(t *testing.T, s *stack) {
		const id = `zoë "{env.HOME}" $host %41, {{.}}`
		s.wantForwarded(s.proxy.get(t, "/", bearer(s.Must("create", id))), id, "-")
	})
}
