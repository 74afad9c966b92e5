package verifycache

import "github.com/tokend/tokend/shadow"

// A Reason is the outcome of a check, in the words of the HTTP API.
type Reason string

const (
	// Accepted is the only reason that lets a caller in.
	Accepted Reason = "accepted"
	// Invalid stands for a wrong secret and an unknown or locked id alike.
	Invalid Reason = "invalid"

	// Expired, Disabled and LacksScope are given only for the right secret.
	Expired    Reason = "expired"
	Disabled   Reason = "disabled"
	LacksScope Reason = "scope"

	// Busy (too much hashing or guessing) and Unavailable (a bad file) mean that
	// the secret was not checked. It may be right.
	Busy        Reason = "busy"
	Unavailable Reason = "unavailable"
)

// A Verdict is the answer to one call of [Verifier.Verify]. The zero Verdict refuses.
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
}

// Accepted reports whether the caller may come in.
func (v Verdict) Accepted() bool { return v.Reason == Accepted }
