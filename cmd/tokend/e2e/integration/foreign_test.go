//go:build integration

package integration

import (
	"crypto/sha256"
	"fmt"
	"testing"
)

func TestImportedKeyWorksUntilItIsDeleted(t *testing.T) {
	const key = "shop_live_7Hq2mVx9LcR4tZb8NwK3yFd6"
	digest := fmt.Sprintf("%x", sha256.Sum256([]byte(key)))
	through(t, shortConfigs, func(t *testing.T, s *stack) {
		s.wantRefused(s.proxy.get(t, "/", bearer(key)), 401, "invalid")
		s.Must("import", "--from", "csv", s.WriteFile("keys.csv", "id,sha256,scopes\nacme,"+digest+",orders\n"))
		for _, credential := range []string{bearer(key), "X-Api-Key: " + key, basic(key, "")} {
			s.wantForwarded(s.proxy.get(t, "/", credential), "acme", "orders")
		}
		s.wantRefused(s.proxy.get(t, "/", bearer(digest)), 401, "invalid")

		for _, leaked := range []string{key, s.plain} {
			s.MustWith(leaked+"\n", "delete", "--secret-stdin")
			s.wantRefused(s.proxy.get(t, "/", bearer(leaked)), 401, "invalid")
		}
		s.wantForwarded(s.proxy.get(t, "/", bearer(s.admin)), "root", "admin read")
	})
}
