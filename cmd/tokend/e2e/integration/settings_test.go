//go:build integration

package integration

import (
	"net/http"
	"slices"
	"strings"
	"testing"
)

// withQuery is the edit that the comment marked SCOPE describes.
func (c config) withQuery(query string) []string {
	if c.program == "nginx" {
		return []string{"auth_request /_tokend/;", "auth_request /_tokend/" + query + ";"}
	}
	return []string{"body=json\n", "body=json&" + query + "\n"}
}

// withOwnLogin is the edit that the comment marked LOGIN describes.
func (c config) withOwnLogin() []string {
	line := "header_up -Authorization"
	switch c.program {
	case "nginx":
		line = `proxy_set_header Authorization "";`
	case "traefik":
		line = `Authorization: ""`
	}
	return append(c.withQuery("header=X-Api-Key"), line, "")
}

// withOrigins is the edit that the comment marked CORS describes.
func (c config) withOrigins(first, second string) []string {
	switch c.program {
	case "nginx":
		return []string{"# https://app.example.com $http_origin;",
			first + " $http_origin;\n" + second + " $http_origin;"}
	case "traefik":
		return []string{"https://app.example.invalid", first + ", " + second}
	}
	return []string{"https://app.example.invalid", first + " " + second}
}

func TestScopeSetting(t *testing.T) {
	each(t, allConfigs, func(t *testing.T, c config) {
		s := newStack(t, c, c.withQuery("scope=admin,read")...)
		reader := s.Must("create", "reader", "--scope", "read", "--scheme", "sha256")
		for _, target := range []string{"/", "/a%20b+c", "/?scope=read", "/?"} {
			s.wantForwarded(s.proxy.get(t, target, bearer(s.admin)), "root", "admin read")
			s.wantRefused(s.proxy.get(t, target, bearer(reader)), 403, "scope")
			s.wantRefused(s.proxy.get(t, target, bearer(s.plain)), 403, "scope")
			s.wantRefused(s.proxy.get(t, target, bearer(s.plain), gitAgent), 403, "scope")
		}
	})
}

// An issued token passes only a guard that names a scope or its prefix, as the comment at SCOPE says.
func TestIssuedTokensNeedAScopeOrAPrefix(t *testing.T) {
	each(t, shortConfigs, func(t *testing.T, c config) {
		for query, status := range map[string]int{"challenge=bearer": 403, "prefix=cust-": 200, "scope=read": 200} {
			s := newStack(t, c, c.withQuery(query)...)
			s.Must("create", "shop", "--issue-prefix", "cust-", "--issue-scope", "read")
			issued := s.Must("create", "cust-ann", "--scope", "read")
			if r := s.proxy.get(t, "/", bearer(issued)); status == 200 {
				s.wantForwarded(r, "cust-ann", "read")
				s.wantRefused(s.proxy.get(t, "/", bearer(s.plain)), 403, "scope")
			} else {
				s.wantRefused(r, status, "scope")
			}
		}
	})
}

func TestLocationAddedToNginxIsProtected(t *testing.T) {
	each(t, only(allConfigs, "nginx"), func(t *testing.T, c config) {
		s := newStackWithoutProxy(t, c)
		s.startProxy("    location / {", "location /added/ { proxy_pass http://"+s.serviceAddress+"; }\nlocation / {")
		s.wantRefused(s.proxy.get(t, "/added/", forgedIdentity('-', '-')...), 401, "invalid")
		for _, credential := range []string{bearer(s.plain), "X-Api-Key: " + s.plain} {
			s.wantForwarded(s.proxy.get(t, "/added/", append(forgedIdentity('-', '-'), credential)...), "plain", "-")
		}
	})
}

func TestLoginSetting(t *testing.T) {
	const jwt = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhbm4ifQ.c2lnbmF0dXJl"
	each(t, configsWithSettings, func(t *testing.T, c config) {
		s := newStack(t, c, c.withOwnLogin()...)
		s.wantRefused(s.proxy.get(t, "/", bearer(jwt)), 401, "invalid")
		s.wantRefused(s.proxy.get(t, "/?header=Authorization", bearer(s.plain)), 401, "invalid")

		s.setService(func(w http.ResponseWriter, r *http.Request) {
			for _, name := range []string{"Authorization", "X-Api-Key", "X-Token-Id"} {
				w.Header()["Saw-"+name] = r.Header[name]
			}
		})
		saw := s.proxy.get(t, "/", bearer(jwt), "X-Api-Key: "+s.plain).want(t, 200).header
		if saw.Get("Saw-Authorization") != "Bearer "+jwt || saw.Get("Saw-X-Api-Key") != "" ||
			saw.Get("Saw-X-Token-Id") != "plain" {
			t.Errorf("the service saw %v", saw)
		}
	})
}

const (
	appOrigin   = "https://app.example.com"
	adminOrigin = "https://admin.example.com"
)

func (s *stack) preflight(target, origin string) response {
	s.T.Helper()
	return s.proxy.send(s.T, "OPTIONS", target, "", "Origin: "+origin,
		"Access-Control-Request-Method: PUT", "Access-Control-Request-Headers: authorization,x-api-key")
}

// wantOrigin checks which origins a reply lets a browser show it to.
func (r response) wantOrigin(t *testing.T, origins ...string) {
	t.Helper()
	if got := r.header.Values("Access-Control-Allow-Origin"); !slices.Equal(got, origins) {
		t.Errorf("a %d allows the origins %q, want %q", r.status, got, origins)
	}
}

func TestNoOriginIsAllowedByDefault(t *testing.T) {
	through(t, allConfigs, func(t *testing.T, s *stack) {
		// Traefik answers every preflight, and leaves the origin out.
		s.wantBlocked(s.preflight("/", appOrigin), 401, 200).wantOrigin(t)
	})
}

func TestCORSSetting(t *testing.T) {
	each(t, configsWithSettings, func(t *testing.T, c config) {
		s := newStack(t, c, c.withOrigins(appOrigin, adminOrigin)...)
		for target, origin := range map[string]string{"/": appOrigin, "/admin": adminOrigin} {
			r := s.wantBlocked(s.preflight(target, origin), 200, 204)
			r.wantOrigin(t, origin)
			// A browser does not take "*" to cover Authorization.
			methods := r.header.Get("Access-Control-Allow-Methods")
			headers := strings.ToLower(r.header.Get("Access-Control-Allow-Headers"))
			if methods != "PUT" && methods != "*" || !strings.Contains(headers, "authorization") ||
				!strings.Contains(headers, "x-api-key") && !strings.Contains(headers, "*") {
				t.Errorf("the preflight allows %q with %q", methods, headers)
			}
		}
		for _, other := range []string{
			"https://other.example", appOrigin + ".other.example", "http://app.example.com", "null",
		} {
			s.wantBlocked(s.preflight("/", other), 401, 200).wantOrigin(t)
		}

		// Any other request from the origin needs a token, and its page can read the reply.
		origin := "Origin: " + appOrigin
		s.wantRefused(s.proxy.send(t, "OPTIONS", "/", "", origin), 401, "invalid").wantOrigin(t, appOrigin)
		s.wantRefused(s.proxy.get(t, "/", origin, "Access-Control-Request-Method: PUT"), 401, "invalid").
			wantOrigin(t, appOrigin)
		r := s.proxy.get(t, "/", origin, bearer(s.plain))
		s.wantForwarded(r, "plain", "-")
		r.wantOrigin(t, appOrigin)
		if !slices.Contains(r.header.Values("Vary"), "Origin") {
			t.Errorf("a cache could give this reply to another origin: %v", r.header)
		}

		// Browsers refuse a reply that names the origin twice.
		s.setService(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Access-Control-Allow-Origin", appOrigin)
		})
		s.proxy.get(t, "/", origin, bearer(s.plain)).want(t, 200).wantOrigin(t, appOrigin)
	})
}

// Each of these settings, made for other sites, would let a request or a forged header through.
func TestNginxInheritsNothingUnsafe(t *testing.T) {
	const upstream, inherited = "upstream tokend {", `
		satisfy any; allow 127.0.0.1; deny all;
		underscores_in_headers on; ignore_invalid_headers off;
		proxy_cache_path cache keys_zone=all:1m; proxy_cache all;
		proxy_cache_valid 1h; proxy_ignore_headers Cache-Control;
		proxy_intercept_errors on;
	`
	each(t, only(allConfigs, "nginx"), func(t *testing.T, c config) {
		s := newStack(t, c, upstream, inherited+upstream)
		s.wantForwarded(s.proxy.get(t, "/", "X_Token_Id: forged", "X~Token~Id: forged", bearer(s.plain)), "plain", "-")
		s.wantRefused(s.proxy.get(t, "/"), 401, "invalid")

		s.setService(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "not yours", http.StatusForbidden) })
		if body := s.proxy.get(t, "/", bearer(s.plain)).want(t, 403).body; body != "not yours\n" {
			t.Errorf("the service's own refusal became %q", body)
		}
	})
}

// A rule without a host would outrank another site's, since it is longer.
func TestTraefikLeavesOtherHostsAlone(t *testing.T) {
	each(t, only(allConfigs, "traefik"), func(t *testing.T, c config) {
		s := newStack(t, c, "rule: '", "rule: 'Host(`service.example`) && ")
		s.wantForwarded(s.proxy.get(t, "/", bearer(s.plain)), "plain", "-")
		for _, header := range []string{"Accept: */*", "Upgrade: h2c"} {
			for _, path := range []string{"/", "/admin", "/public/", "/a;b"} {
				s.wantBlocked(s.proxy.get(t, "http://blog.example"+path, bearer(s.admin), header), 404)
			}
		}
	})
}
