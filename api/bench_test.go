package api

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/tokend/tokend/api/internal/lastuse"
	"github.com/tokend/tokend/shadow"
)

// BenchmarkBookkeeping reports what metrics and last use add to a cache hit, as
// the median over pairs of short rounds whose order alternates.
func BenchmarkBookkeeping(b *testing.B) {
	const round = 500
	path, secret := b.TempDir()+"/token.shadow", shadow.GenerateToken()
	credential, err := shadow.NewCredential(secret, cheap)
	must(b, err)
	must(b, shadow.EditOrCreate(b.Context(), path, func(d *shadow.Draft) error {
		_, err := d.Put(shadow.Token{ID: "ci", Current: credential})
		return err
	}))
	store, err := shadow.Open(path, shadow.Options{})
	must(b, err)
	defer store.Close()
	s := newServer(store, Config{})
	var stop func()
	s.lastUse, stop = lastuse.Start(b.TempDir(), store, s.log)
	defer stop()

	hits := [2]func() bool{
		func() bool { return s.verifier.Verify(context.Background(), "", secret).Accepted() },
		func() bool { return s.judge(peer{}, "", secret, nil).Accepted() },
	}
	for began := time.Now(); time.Since(began) < 100*time.Millisecond; { // until the store trusts its stamp
		hits[1]()
	}
	var bare, overhead []float64
	for b.Loop() {
		var took [2]float64
		for i := range hits {
			which := (i + len(bare)) % 2
			began := time.Now()
			for range round {
				if !hits[which]() {
					b.Fatal("refused")
				}
			}
			took[which] = float64(time.Since(began)) / round
		}
		bare, overhead = append(bare, took[0]), append(overhead, 100*(took[1]/took[0]-1))
	}
	slices.Sort(bare)
	slices.Sort(overhead)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(bare[len(bare)/2], "bare-ns/hit")
	b.ReportMetric(overhead[len(overhead)/2], "%overhead")
}
