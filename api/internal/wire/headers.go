package wire

import (
	"strconv"
	"strings"
	"time"
)

// The challenges of a 401.
const (
	BearerChallenge = `Bearer realm="tokend"`
	BasicChallenge  = `Basic realm="tokend"`
)

// The headers that describe a token's rate.
const (
	LimitHeader     = "X-RateLimit-Limit"
	RemainingHeader = "X-RateLimit-Remaining"
)

// ScopeChallenge returns RFC 6750's challenge for a token that lacks one of scopes.
// It leaves out a list that could overflow a proxy's buffer, or that holds a token.
func ScopeChallenge(scopes []string) string {
	const challenge, longestList = BearerChallenge + `, error="insufficient_scope"`, 512
	list := strings.Join(scopes, " ")
	needsEscape := func(r rune) bool { return r < ' ' || r > '~' || r == '"' || r == '\\' }
	if list == "" || len(list) > longestList || strings.Contains(list, "tkd_") || strings.ContainsFunc(list, needsEscape) {
		return challenge
	}
	return challenge + `, scope="` + list + `"`
}

// RetryAfter returns a Retry-After value: the first whole second at which wait is over.
func RetryAfter(wait time.Duration) string {
	return strconv.FormatInt(int64(max((wait+time.Second-1)/time.Second, 1)), 10)
}

// IsHTTPToken reports whether word can name a header or a scheme (RFC 9110, 5.6.2).
func IsHTTPToken(word string) bool {
	return word != "" && !strings.ContainsFunc(word, func(r rune) bool {
		return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
	})
}
