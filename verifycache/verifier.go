// Package verifycache decides whether a request is accepted, and caches the
// result of each hash so that it is computed once.
//
// The cache holds facts that cannot go stale: that a secret does, or does not,
// match a stored hash. All that can change (whether the token exists, its hash,
// its expiry, scopes and limits, whether it is disabled) is read from a current
// snapshot on every call. So no state of the cache can admit a revoked token; at
// worst it costs a hash. Secrets are held only as HMAC tags under a random key.
//
// A [Verifier] is safe for concurrent use, and needs no daemon.
package verifycache

import (
	"cmp"
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/puzpuzpuz/xsync/v3"

	"github.com/tokend/tokend/shadow"
)

// The values that zero [Options] stand for.
const (
	DefaultCacheSize = 200_000 // 100,000 tokens, all in the middle of a rotation
	DefaultGuessRate = 20
)

// Options configure a [Verifier]. The zero value is ready to use.
type Options struct {
	// CacheSize bounds the number of correct secrets that are cached.
	CacheSize int
	// NoCache starts the verifier with its cache disabled.
	NoCache bool
	// GuessRate is how often a second each id may miss the cache with a short
	// secret that is not a generated token. A negative rate is no limit.
	GuessRate int
	// OnHash, if set, is told how long each hash took, from any goroutine. It
	// delays the verdict, so it must be quick.
	OnHash func(scheme string, took time.Duration)
}

// A Verifier checks secrets against a store.
type Verifier struct {
	store     *shadow.Store
	now       func() time.Time
	cacheSize int
	cache     atomic.Pointer[cache] // nil while disabled
	queue     *queue
	budget    *budget
	rates     *rateLimiter
	ids       *tagger // keyed hashes of ids; unlike the cache's key, it outlives a flush

	hits                         *xsync.Counter
	misses, contended, evictions atomic.Uint64
}

// New returns a verifier for store. It lasts as long as the store does.
func New(store *shadow.Store, options Options) *Verifier {
	return newVerifier(store, options, time.Now, runtime.GOMAXPROCS(0))
}

func newVerifier(store *shadow.Store, options Options, now func() time.Time, cores int) *Verifier {
	v := &Verifier{
		store:     store,
		now:       now,
		cacheSize: cmp.Or(max(options.CacheSize, 0), DefaultCacheSize),
		queue:     newQueue(cores, options.OnHash),
		budget:    newBudget(cmp.Or(options.GuessRate, DefaultGuessRate), now),
		rates:     newRateLimiter(store, now),
		ids:       newTagger(),
		hits:      xsync.NewCounter(),
	}
	if !options.NoCache {
		v.EnableCache()
	}
	store.OnChange(func(changes []shadow.Change) {
		v.rates.update(changes)
		if c := v.cache.Load(); c != nil {
			c.accepted.clear(changes)
		}
	})
	return v
}

// Verify checks a secret against the file as it is when Verify is called. The id
// may be empty for a generated or foreign token. The token must hold every one
// of scopes. It is [Verifier.Check] for a client whose address is unknown.
func (v *Verifier) Verify(ctx context.Context, id string, secret []byte, scopes ...string) Verdict {
	return v.Check(ctx, Request{ID: id, Secret: secret, Scopes: scopes})
}

// Check verifies a request against the file as it is when Check is called.
//
// It does not keep the secret. It waits in the hash queue for five seconds at
// most; if ctx ends sooner the verdict is [Busy] or [Unavailable].
func (v *Verifier) Check(ctx context.Context, r Request) Verdict {
	return v.Batch(ctx).Check(ctx, r)
}

// FlushCache forgets every secret and draws a new key. A disabled cache stays so.
func (v *Verifier) FlushCache() {
	// A whole new cache, because xsync's Clear can return without clearing. If
	// the swap fails, another call has just flushed or disabled it.
	if old := v.cache.Load(); old != nil {
		v.cache.CompareAndSwap(old, newCache(v.cacheSize, newTagger()))
	}
}

// DisableCache forgets every secret. Until [Verifier.EnableCache], each call of
// Verify does its own hash.
func (v *Verifier) DisableCache() { v.cache.Store(nil) }

// EnableCache turns a disabled cache on, empty. An enabled one stays as it is.
func (v *Verifier) EnableCache() { v.cache.CompareAndSwap(nil, newCache(v.cacheSize, newTagger())) }

// Stats are a verifier's gauges, and its counters since it was made.
type Stats struct {
	CacheEnabled bool
	Entries      int    // correct secrets in the cache
	Hits         uint64 // secrets that the cache knew, as correct or as wrong
	Misses       uint64
	Contended    uint64 // inserts that found the lock held
	Evictions    uint64 // entries dropped to make room
	Hashes       uint64 // stored-hash checks, dummy hashes included
	QueuedTokens int    // hashes of generated tokens, waiting or running
	QueuedOthers int    // the same for other secrets
}

// Stats returns the current figures.
func (v *Verifier) Stats() Stats {
	stats := Stats{
		Hits: uint64(v.hits.Value()), Misses: v.misses.Load(),
		Contended: v.contended.Load(), Evictions: v.evictions.Load(),
		Hashes: v.queue.hashes.Load(), QueuedTokens: v.queue.tokens.depth(), QueuedOthers: v.queue.others.depth(),
	}
	if c := v.cache.Load(); c != nil {
		stats.CacheEnabled, stats.Entries = true, c.accepted.entries.Size()
	}
	return stats
}
