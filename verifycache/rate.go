package verifycache

import (
	"time"

	"github.com/tokend/tokend/shadow"
)

// A rateBucket holds up to rate.Requests, and regains them evenly over rate.Per.
// It is guarded by limiter.mu.
type rateBucket struct {
	rate   shadow.Rate
	fullAt time.Time // when it will be full again; any earlier time means full
	edited time.Time // when the store last changed its rate
}

// refillTime returns the time in which a bucket regains one request.
func refillTime(rate shadow.Rate) time.Duration {
	return max(rate.Per/time.Duration(rate.Requests), 1)
}

// limit describes the bucket. RetryAfter is set if it is empty.
func (b *rateBucket) limit(now time.Time) Limit {
	// What the bucket holds is counted in the time that it took to gain.
	each, missing := refillTime(b.rate), max(b.fullAt.Sub(now), 0)
	held := each*time.Duration(b.rate.Requests) - missing
	return Limit{
		Size: int64(b.rate.Requests), Remaining: int64(max(held/each, 0)),
		Reset: missing, RetryAfter: max(each-held, 0),
	}
}

// take spends one request. The bucket must hold one.
func (b *rateBucket) take(now time.Time) {
	if b.fullAt.Before(now) {
		b.fullAt = now
	}
	b.fullAt = b.fullAt.Add(refillTime(b.rate))
}

// setRate keeps what was spent, as far as the new rate's size.
func (b *rateBucket) setRate(now time.Time, rate shadow.Rate) {
	if rate != b.rate && b.fullAt.After(now) {
		spent, each := float64(b.fullAt.Sub(now))/float64(refillTime(b.rate)), refillTime(rate)
		b.fullAt = now.Add(time.Duration(min(spent, float64(rate.Requests)) * float64(each)))
	}
	b.rate = rate
}
