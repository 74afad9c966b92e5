//go:build !race

// The race detector makes sync.Pool drop what it is given.

package verifycache

import "testing"

func TestHitAllocatesAtMostTwice(t *testing.T) {
	for _, kind := range hitKinds {
		v, _ := warmVerifier(t, kind.secret, cheap)
		allocations := testing.AllocsPerRun(1000, func() { v.Verify(t.Context(), "ci", kind.secret, "read") })
		equal(t, "hits", v.Stats().Hits, 1001)
		if allocations > 2 {
			t.Errorf("a hit of a %s secret allocates %v times", kind.name, allocations)
		}
	}
}
