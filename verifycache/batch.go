package verifycache

import (
	"context"
	"net/netip"
	"time"

	"github.com/tokend/tokend/shadow"
)

// A Request is a credential, and what is asked of its token.
type Request struct {
	// ID may be empty for a generated or foreign token. Otherwise it must be the token's.
	ID     string
	Secret []byte
	// Scopes must all be held by the token.
	Scopes []string
	// Address is the client's. A token with address ranges refuses the zero Addr.
	Address netip.Addr
	// Issuer asks for a token that may use the management API. An issuer is
	// accepted only with it, and any other token only without it.
	Issuer bool

	// Whole is the text that was split at a colon into ID and Secret. A foreign
	// token may hold colons, so Whole is tried as one first.
	Whole []byte
	// Basic says that ID is a user name of HTTP Basic. If no entry has that id, it
	// may be a placeholder such as "oauth2", or be the token itself.
	Basic bool
}

// A Batch verifies any number of requests against one snapshot, and so with one
// stat of the file.
//
// Use it only for requests that were received in full before it was made. A
// later one may have been sent after a revocation that the batch does not know.
// The zero Batch answers [Unavailable].
type Batch struct {
	verifier *Verifier
	snapshot *shadow.Snapshot // nil if the file is bad
	now      time.Time
}

// Batch returns a batch for the file as it is now. It waits while a changed file is loaded.
func (v *Verifier) Batch(ctx context.Context) Batch {
	snapshot, err := v.store.Snapshot(ctx)
	if err != nil {
		return Batch{}
	}
	return Batch{v, snapshot, v.now()}
}

// TryBatch is [Verifier.Batch], but reports false instead of waiting.
func (v *Verifier) TryBatch() (Batch, bool) {
	snapshot, ok := v.store.TrySnapshot()
	if !ok {
		return Batch{}, false
	}
	return Batch{v, snapshot, v.now()}, true
}

// Check is [Verifier.Check] on the batch's snapshot.
func (b Batch) Check(ctx context.Context, r Request) Verdict {
	verdict, _ := b.verify(ctx, &r, true)
	return verdict
}

// TryCheck is [Batch.Check], but reports false instead of waiting for a hash.
// It has then spent and counted nothing, and Check gives the verdict.
func (b Batch) TryCheck(r Request) (Verdict, bool) {
	return b.verify(context.Background(), &r, false)
}

// verify makes every verdict.
func (b Batch) verify(ctx context.Context, r *Request, mayWait bool) (verdict Verdict, done bool) {
	if b.snapshot == nil {
		return Verdict{Reason: Unavailable}, true
	}
	c := b.claim(r)
	correct, err := b.verifier.match(ctx, &c, mayWait)
	switch {
	case err == errMustWait:
		return Verdict{}, false
	case err != nil:
		return c.refuse(Busy), true
	case !correct, c.dummy:
		return c.refuse(Invalid), true
	case c.wrongID:
		return Verdict{Reason: Invalid, Subject: c.entry.ID(), WrongID: true}, true
	}

	entry, rates := c.entry, b.verifier.rates
	if reason := refusal(entry, r, b.now); reason != "" {
		return Verdict{Reason: reason, Subject: entry.ID(), Quota: rates.peek(entry)}, true
	}
	quota, allowed := rates.spend(entry)
	if !allowed {
		return Verdict{Reason: RateLimited, Subject: entry.ID(), Quota: quota}, true
	}
	return Verdict{Reason: Accepted, Entry: entry, Key: c.key, Subject: entry.ID(), Quota: quota}, true
}

// refusal says why a token whose secret is correct may not make r, or returns "".
func refusal(entry *shadow.Entry, r *Request, now time.Time) Reason {
	switch _, issuer := entry.Issuer(); {
	case entry.Disabled():
		return Disabled
	case entry.Expired(now):
		return Expired
	case !entry.AllowsAddress(r.Address):
		return WrongAddress
	case issuer != r.Issuer, !entry.HasScopes(r.Scopes):
		return LacksScope
	}
	return ""
}
