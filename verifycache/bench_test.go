package verifycache

import (
	"context"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

// settle returns once the store trusts a stat of the file instead of reading it,
// which takes real time after an edit.
func (r *rig) settle() {
	r.t.Helper()
	r.await("settled", 1, func() int {
		r.store.Snapshot(r.t.Context())
		if _, ok := r.TryBatch(); !ok {
			return 0
		}
		return 1
	})
}

// warmVerifier returns a verifier as New makes it, with secret cached as "ci".
func warmVerifier(t testing.TB, secret []byte, cost shadow.Cost) (*Verifier, shadow.Hash) {
	r := newRig(t, Options{})
	credential, err := shadow.NewCredential(secret, cost)
	r.must(err)
	r.put(shadow.Token{ID: "ci", Current: credential, Scopes: []string{"deploy", "read"}, Expires: time.Now().AddDate(1, 0, 0)})
	r.Verifier = New(r.store, Options{})
	r.expect(Accepted, oneHash, "ci", string(secret))
	r.settle()
	return r.Verifier, credential.Hash
}

var hitKinds = []struct {
	name   string
	secret []byte
}{{"generated", shadow.GenerateToken()}, {"chosen", []byte("correct horse")}}

// BenchmarkHit times a cache hit, with its stat, and reports as x-argon2id how
// many times faster that is than hashing at the default cost.
func BenchmarkHit(b *testing.B) {
	for _, kind := range hitKinds {
		b.Run(kind.name, func(b *testing.B) {
			v, hash := warmVerifier(b, kind.secret, shadow.DefaultCost())
			// The fastest of several hashes, so that noise cannot flatter the cache.
			hashTime := time.Hour
			for range 10 {
				began := time.Now()
				hash.Verify(kind.secret)
				hashTime = min(hashTime, time.Since(began))
			}
			b.ReportAllocs()
			for b.Loop() {
				if !v.Verify(context.Background(), "ci", kind.secret, "read").Accepted() {
					b.Fatal("refused")
				}
			}
			equal(b, "hashes", v.Stats().Hashes, 1)
			b.ReportMetric(hashTime.Seconds()*1000, "argon2id-ms")
			b.ReportMetric(hashTime.Seconds()*float64(b.N)/b.Elapsed().Seconds(), "x-argon2id")
		})
	}
}

func BenchmarkHitParallel(b *testing.B) {
	token := shadow.GenerateToken()
	v, _ := warmVerifier(b, token, cheap)
	b.ReportAllocs()
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			if !v.Verify(context.Background(), "", token).Accepted() {
				b.Error("refused")
			}
		}
	})
}

// BenchmarkBatchHit times a verdict without its stat.
func BenchmarkBatchHit(b *testing.B) {
	token := shadow.GenerateToken()
	v, _ := warmVerifier(b, token, cheap)
	batch := v.Batch(b.Context())
	b.ReportAllocs()
	for b.Loop() {
		if verdict, _ := batch.TryCheck(Request{Secret: token}); !verdict.Accepted() {
			b.Fatal("refused")
		}
	}
}

// BenchmarkHitAmongMany asks for each of 100,000 tokens in turn, so that little of what it reads is in the CPU's cache.
func BenchmarkHitAmongMany(b *testing.B) {
	r := newRig(b, Options{})
	tokens := r.createMany(100_000)
	rand.Shuffle(len(tokens), func(i, j int) { tokens[i], tokens[j] = tokens[j], tokens[i] })
	batch, requests := r.Batch(b.Context()), make([]Request, len(tokens))
	for i, token := range tokens {
		requests[i].Secret = []byte(token)
		batch.Check(b.Context(), requests[i])
	}
	for i := 0; b.Loop(); i++ {
		if verdict, _ := batch.TryCheck(requests[i%len(requests)]); !verdict.Accepted() {
			b.Fatal(verdict)
		}
	}
}
