//go:build !race

// The race detector makes sync.Pool drop what it is given.

package verifycache

import (
	"net/netip"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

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

func TestHitInABatchAllocatesNothing(t *testing.T) {
	r, limited := limitedRig(t, 1e6, time.Second)
	address := netip.MustParseAddr("192.0.2.1")
	r.change("ci", func(t *shadow.Token) { t.CIDRs = []netip.Prefix{netip.PrefixFrom(address, 32)} })
	token := r.create("free", generate())
	for name, request := range map[string]Request{
		"generated": {Secret: []byte(token)},
		"foreign":   {Secret: []byte(r.createForeign("shop", foreignToken))},
		"chosen":    basic("mail", r.create("mail", "hunter2")),
		"limited":   {Secret: []byte(limited), Address: address},
		"basic":     basic("oauth2", token),
	} {
		r.settle()
		batch := r.Batch(t.Context())
		batch.Check(t.Context(), request)
		allocations := testing.AllocsPerRun(1000, func() {
			if verdict, _ := batch.TryCheck(request); !verdict.Accepted() {
				t.Fatalf("%s: %+v", name, verdict)
			}
		})
		equal(t, "allocations of a hit: "+name, allocations, 0)
	}
}
