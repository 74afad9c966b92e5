package verifycache

import (
	"time"

	"github.com/tokend/tokend/shadow"
)

// A Reason is the outcome of a check, in the words of the HTTP API.
type Reason string

const (
	// Accepted is the only reason that lets a caller in.
	Accepted Reason = "accepted"
	// Invalid stands for a wrong secret and an unknown or locked id alike.
	Invalid Reason = "invalid"

	// These five are given only for the correct secret. The first that applies counts.
	Disabled     Reason = "disabled"
	Expired      Reason = "expired"
	WrongAddress Reason = "address"
	LacksScope   Reason = "scope"
	RateLimited  Reason = "rate"

	// Busy (too much hashing or guessing) and Unavailable (a bad file) mean that
	// the secret was not checked. It may be correct.
	Busy        Reason = "busy"
	Unavailable Reason = "unavailable"
)

// A Verdict is the answer to one request. The zero Verdict refuses.
type Verdict struct {
	Reason Reason
	// Entry is the token that was accepted. It is nil for every refusal.
	Entry *shadow.Entry
	// Key tells which of the entry's secrets was accepted: it is that secret's
	// KEY, or empty for one that is not a generated token.
	Key string
	// Subject is for logs: the id that the request was about, if that id is in
	// the store. It is never text that only the caller supplied, which could be
	// a misplaced secret. In a refusal it says nothing of who the caller is.
	Subject string
	// WrongID is for logs too: the verdict is [Invalid] because a correct token
	// came with an id that is not its own.
	WrongID bool
	// Quota is set if the secret is correct and its token has a rate.
	Quota Quota
}

// A Quota is the state of a token's rate limit after a request.
type Quota struct {
	Limit      int           // the size of the bucket; zero for a token without a rate
	Remaining  int           // how many more requests would be accepted at once
	RetryAfter time.Duration // with [RateLimited], the time until one would be
}

// Accepted reports whether the request is accepted.
func (v Verdict) Accepted() bool { return v.Reason == Accepted }
