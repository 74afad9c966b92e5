//go:build integration

package integration

import (
	"fmt"
	"net/http"
	"testing"
)

// whoami is a service that answers with the token's id.
func whoami(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Header.Get("X-Token-Id")) }

func TestCurl(t *testing.T) {
	through(t, shortConfigs, func(t *testing.T, s *stack) {
		s.setService(whoami)
		url, token := "http://"+s.proxy.address, s.plain
		for _, args := range [][]string{
			{url, "-u", token + ":"},
			{url, "-u", token + ":x-oauth-basic"},
			{url, "-u", "oauth2:" + token},
			{"http://" + token + "@" + s.proxy.address},
			{url, "--oauth2-bearer", token},
			{url, "-H", "Authorization: Token " + token},
			{url, "-H", "Authorization: Api-Key " + token},
			{url, "-H", "Authorization: " + token},
			{url, "-H", bearer(token), "-H", "X-Api-Key: " + token},
		} {
			if got := s.succeeds(s.command("curl", append(args, "-sS")...)); got != "plain" {
				t.Errorf("curl %q: %s", args, got)
			}
		}
		// A name that is another token's id, or an unknown word, is refused.
		for _, name := range []string{"root", "ann"} {
			s.fails(s.command("curl", url, "-sS", "--fail-with-body", "-u", name+":"+token), `{"error":"invalid"}`)
		}
	})
}
