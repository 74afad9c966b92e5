package verifycache

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/puzpuzpuz/xsync/v3"

	"github.com/tokend/tokend/shadow"
)

// A rateLimiter has a token bucket for each id that has a rate and has been
// used. It is no part of the cache, so a flush refills nothing.
type rateLimiter struct {
	store   *shadow.Store
	now     func() time.Time
	buckets *xsync.MapOf[string, *rateBucket]
}

func newRateLimiter(store *shadow.Store, now func() time.Time) *rateLimiter {
	return &rateLimiter{store: store, now: now, buckets: xsync.NewMapOf[string, *rateBucket]()}
}

// spend takes one request from entry's bucket, and reports whether there was one.
func (l *rateLimiter) spend(entry *shadow.Entry) (quota Quota, allowed bool) {
	rate := entry.Rate()
	if rate.IsZero() {
		return Quota{}, true
	}
	b, found := l.buckets.Load(entry.ID())
	if !found {
		id := strings.Clone(entry.ID()) // or it would keep the snapshot's text in memory
		if b, found = l.buckets.LoadOrStore(id, &rateBucket{rate: rate}); !found {
			go l.dropIfUnlimited(id)
		}
	}
	return b.take(l.now, rate, 1)
}

// peek returns the state of entry's bucket, and spends nothing.
func (l *rateLimiter) peek(entry *shadow.Entry) Quota {
	rate := entry.Rate()
	if rate.IsZero() {
		return Quota{}
	}
	b, found := l.buckets.Load(entry.ID())
	if !found {
		return Quota{Limit: rate.Requests, Remaining: rate.Requests}
	}
	quota, _ := b.take(l.now, rate, 0)
	return quota
}

// update follows edits: a bucket takes its token's new rate, or goes with it.
func (l *rateLimiter) update(changes []shadow.Change) {
	for _, change := range changes {
		switch b, found := l.buckets.Load(change.ID); {
		case !found:
		case !l.needsBucket(change.New):
			l.buckets.Delete(change.ID)
		case !change.New.Rate().IsZero():
			b.take(l.now, change.New.Rate(), 0)
		}
	}
}

// needsBucket counts a locked entry, or a typo and its fix would refill the bucket.
func (l *rateLimiter) needsBucket(entry *shadow.Entry) bool {
	return entry != nil && (!entry.Rate().IsZero() || entry.Fault(l.now()) != nil)
}

// dropIfUnlimited checks a new bucket. A request that began before its token was
// deleted can make one after update has run, and nothing else would remove it.
func (l *rateLimiter) dropIfUnlimited(id string) {
	if snapshot, err := l.store.Snapshot(context.Background()); err == nil && !l.needsBucket(snapshot.ByID(id)) {
		l.buckets.Delete(id)
	}
}

// A rateBucket holds up to rate.Requests, and regains them evenly over rate.Per.
type rateBucket struct {
	mu     sync.Mutex
	rate   shadow.Rate
	fullAt time.Time // when it will be full again; any earlier time means full
}

// refillTime returns the time in which a bucket regains one request.
func refillTime(rate shadow.Rate) time.Duration {
	return max(rate.Per/time.Duration(rate.Requests), 1)
}

// take spends n requests if the bucket holds that many. It reads the clock under
// the lock, so that time never runs backwards from one caller to the next.
func (b *rateBucket) take(clock func() time.Time, rate shadow.Rate, n int) (quota Quota, allowed bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now, each := clock(), refillTime(rate)
	capacity := each * time.Duration(rate.Requests)
	if rate != b.rate {
		b.changeRate(now, rate)
	}
	// What the bucket holds is counted in the time that it took to gain.
	held := capacity - max(b.fullAt.Sub(now), 0)
	cost := each * time.Duration(n)
	if held < cost {
		return Quota{Limit: rate.Requests, RetryAfter: cost - held}, false
	}
	held -= cost
	b.fullAt = now.Add(capacity - held)
	return Quota{Limit: rate.Requests, Remaining: int(held / each)}, true
}

// changeRate keeps the number of requests that the bucket holds, so that an edit
// refills nothing. A full bucket stays full. b.mu is held.
func (b *rateBucket) changeRate(now time.Time, rate shadow.Rate) {
	if b.fullAt.After(now) {
		held := float64(b.rate.Requests) - float64(b.fullAt.Sub(now))/float64(refillTime(b.rate))
		missing := max(float64(rate.Requests)-held, 0)
		b.fullAt = now.Add(time.Duration(missing * float64(refillTime(rate))))
	}
	b.rate = rate
}
