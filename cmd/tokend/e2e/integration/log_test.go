//go:build integration

package integration

import (
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// logLine waits for the proxy's line that holds text.
func (s sandbox) logLine(text string) (line string) {
	s.T.Helper()
	rig.Eventually(s.T, text+" is logged", func() bool {
		for line = range strings.Lines(s.logs()) {
			if strings.Contains(line, text) && !strings.HasPrefix(line, `{"level":"debug"`) {
				return true
			}
		}
		return false
	})
	return line
}

func TestAccessLogHasTheIDAndNoCredential(t *testing.T) {
	through(t, allConfigs, func(t *testing.T, s *stack) {
		const id = "ci-{env.HOME}-$host"
		token := s.Must("create", id, "--scheme", "sha256")
		for path, credential := range map[string]string{
			"/as-bearer": bearer(token), "/as-name": basic(token, ""), "/as-password": basic("oauth2", token),
			"/as-key": "X-Api-Key: " + token,
		} {
			s.wantForwarded(s.proxy.get(t, path, credential, "X-Token-Id: forged"), id, "-")
			if line := s.logLine(path); !strings.Contains(line, id) {
				t.Errorf("the id is not in %s", line)
			}
		}

		s.wantBlocked(s.proxy.get(t, "/refused", basic("basic-name", token), "X-Token-Id: forged"), 401)
		if line := s.logLine("/refused"); !strings.Contains(line, " - - [") && !strings.Contains(line, `"user_id":""`) {
			t.Errorf("a refused request has a user in %s", line)
		}

		// Traefik has no way to keep the query out of its log.
		if s.config.program != "traefik" {
			s.wantBlocked(s.proxy.get(t, "/in-url?access_token="+token), 401)
			s.logLine("/in-url")
		}

		// An outage also writes to the proxy's error log.
		must(t, s.daemon.Stop())
		s.wantBlocked(s.proxy.get(t, "/down", basic(token, ""), "X-Api-Key: "+token), 500, 502, 503)
		s.logLine("/down")
		for _, text := range []string{
			token, strings.TrimPrefix(basic(token, ""), "Authorization: Basic "), "oauth2", "basic-name", "forged",
		} {
			if logs := s.logs(); strings.Contains(logs, text) {
				t.Errorf("%q is in the logs:\n%s", text, logs)
			}
		}
	})
}

// Caddy gives a request to its default log, and not the site's, if it spells the site's name differently.
func TestCaddysDefaultLogHasNoCredential(t *testing.T) {
	each(t, only(allConfigs, "caddy", "caddy-debian"), func(t *testing.T, c config) {
		s := newStack(t, c, "\nhttp://", "\nhttp://api.test")
		for _, host := range []string{"API.test", s.proxy.address, "api.test"} {
			s.proxy.get(t, "http://"+host+"/asked-as-"+host+"?access_token="+s.plain, "X-Api-Key: "+s.plain)
			select {
			case <-s.requests:
			default:
			}
		}
		s.logLine("/asked-as-api.test")
		if logs := s.logs(); !strings.Contains(logs, "/asked-as-API.test") || strings.Contains(logs, s.plain) {
			t.Errorf("want the requests without their token in the logs:\n%s", logs)
		}
	})
}

// Caddy's own redirects, such as the one to HTTPS, repeat the client's URL.
func TestCaddyLogsNoTokenInARedirect(t *testing.T) {
	each(t, only(allConfigs, "caddy", "caddy-debian"), func(t *testing.T, c config) {
		s := newStack(t, c, "\troute {\n", "\troute {\nredir https://{host}{uri} 308\n")
		s.proxy.get(t, "/moved?access_token="+s.plain).want(t, 308)
		if line := s.logLine("/moved"); strings.Contains(line, s.plain) {
			t.Errorf("the token is in %s", line)
		}
	})
}
