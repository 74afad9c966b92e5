//go:build integration

package integration

import (
	"fmt"
	"path"
	"strings"
	"testing"
)

func TestProxyVerdicts(t *testing.T) {
	throughEachProxy(t, func(t *testing.T, s *stack) {
		s.wantForwarded(s.proxy.get(t, "/public/logo.png"), "", "")
		s.wantForwarded(s.proxy.get(t, "/public/logo.png", bearer(s.plain), "X-Api-Key: "+s.plain), "", "")
		for _, credential := range []string{
			bearer(s.plain), basic("plain", s.plain), "X-Api-Key: " + s.plain, "Authorization: PBSAPIToken=plain:" + s.plain,
		} {
			s.wantForwarded(s.proxy.get(t, "/reports", credential), "plain", "-")
			s.wantBlocked(s.proxy.get(t, "/admin/users", credential), 403)
		}
		s.wantForwarded(s.proxy.get(t, "/admin/users", bearer(s.admin)), "root", "admin read")

		for _, headers := range [][]string{
			nil, {bearer("wrong")}, {bearer(s.run("generate"))}, {basic("root", s.plain)}, {bearer(s.admin), "X-Api-Key: " + s.plain},
		} {
			for _, target := range []string{"/", "/admin/users"} {
				r := s.wantBlocked(s.proxy.get(t, target, headers...), 401)
				if got := r.header.Values("WWW-Authenticate"); len(got) != 1 || got[0] != `Bearer realm="tokend"` {
					t.Errorf("the challenge is %q", got)
				}
			}
		}
		s.wantBlocked(s.proxy.get(t, "/", bearer(s.plain), bearer(s.admin)), 400, 401)
		s.wantBlocked(s.proxy.get(t, "/", "X-Api-Key: "+s.plain, "X-Api-Key: "+s.admin), 401)

		s.run("disable", "plain")
		told := map[string]string{"caddy": "disabled", "traefik": "disabled"}[path.Base(t.Name())]
		if got := s.wantBlocked(s.proxy.get(t, "/reports", bearer(s.plain)), 401).header.Get("X-Token-Reason"); got != told {
			t.Errorf("the client is told %q, want %q", got, told)
		}
		s.run("enable", "plain")
		s.wantForwarded(s.proxy.get(t, "/reports", bearer(s.plain)), "plain", "-")

		s.run("revoke", "plain")
		s.wantBlocked(s.proxy.get(t, "/reports", bearer(s.plain)), 401)
		s.wantForwarded(s.proxy.get(t, "/reports", bearer(s.admin)), "root", "admin read")
	})
}

func TestProxyFailsClosed(t *testing.T) {
	throughEachProxy(t, func(t *testing.T, s *stack) {
		s.wantForwarded(s.proxy.get(t, "/", bearer(s.plain)), "plain", "-")

		must(t, s.daemon.Stop())
		down := map[string]int{"nginx": 503, "caddy": 502, "traefik": 500}[path.Base(t.Name())]
		s.wantBlocked(s.proxy.get(t, "/", bearer(s.plain)), down)
		s.wantBlocked(s.proxy.get(t, "/admin", bearer(s.admin)), down)
		s.wantForwarded(s.proxy.get(t, "/public/"), "", "")

		s.serve(s.flags...)
		s.wantForwarded(s.proxy.get(t, "/", bearer(s.plain)), "plain", "-")

		s.exhaustGuessBudget(func(id, secret string) bool {
			r := s.wantBlocked(s.proxy.get(t, "/", basic(id, secret)), 401, 429)
			if r.status == 429 && r.header.Get("Retry-After") == "" {
				t.Error("429 without Retry-After")
			}
			return r.status == 429
		})

		s.breakStore()
		s.wantBlocked(s.proxy.get(t, "/", bearer(s.plain)), 503)
		s.wantBlocked(s.proxy.send(t, "POST", "/admin", "x", bearer(s.admin), contentLength("x")), 503)
	})
}

func TestProxyPassesLargeRequests(t *testing.T) {
	throughEachProxy(t, func(t *testing.T, s *stack) {
		upload := strings.Repeat("0123456789", 1<<20)
		chunked := fmt.Sprintf("%x\r\n%s\r\n0\r\n\r\n", len(upload), upload)
		for framing, body := range map[string]string{contentLength(upload): upload, "Transfer-Encoding: chunked": chunked} {
			v := s.wantForwarded(s.proxy.send(t, "PUT", "/admin/backup", body, bearer(s.admin), framing), "root", "admin read")
			if v.body != upload {
				t.Errorf("%s: %d bytes of %d arrived", framing, len(v.body), len(upload))
			}
		}

		cookie := "session=" + strings.Repeat("c", 7<<10)
		if v := s.wantForwarded(s.proxy.get(t, "/", bearer(s.plain), "Cookie: "+cookie), "plain", "-"); v.header.Get("Cookie") != cookie {
			t.Error("the cookie did not arrive")
		}
	})
}

func TestLogNamesTheClientBehindAProxy(t *testing.T) {
	throughEachProxy(t, func(t *testing.T, s *stack) {
		s.wantBlocked(s.proxy.get(t, "/admin", bearer(s.plain), "X-Forwarded-For: 192.0.2.1"), 403)
		_, line, _ := strings.Cut(s.daemon.Log(), "msg=refused")
		if !strings.Contains(line, "client=127.0.0.1 ") || strings.Contains(line, "192.0.2.1") {
			t.Errorf("the refusal was logged as %q", line)
		}
	})
}

// An id may hold what a proxy's configuration language would expand.
func TestProxyKeepsIDsAsText(t *testing.T) {
	throughEachProxy(t, func(t *testing.T, s *stack) {
		const id = `zoë "{env.HOME}" $host %41, {{.}}`
		s.wantForwarded(s.proxy.get(t, "/", bearer(s.run("create", id))), id, "-")
	})
}
