package wire

import (
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/tokend/tokend/shadow/secret"
)

// The challenges of a 401.
const (
	BearerChallenge = `Bearer realm="tokend"`
	BasicChallenge  = `Basic realm="tokend"`
)

// The headers that describe a rate or a quota.
const (
	LimitHeader     = "X-RateLimit-Limit"
	RemainingHeader = "X-RateLimit-Remaining"
	ResetHeader     = "X-RateLimit-Reset"
)

// StatusOf returns the HTTP status of a verdict with that reason. One that it does
// not know could not be checked.
func StatusOf[Reason ~string](reason Reason) int {
	switch reason {
	case "accepted":
		return http.StatusOK
	case "invalid", "expired", "disabled":
		return http.StatusUnauthorized
	case "address", "scope":
		return http.StatusForbidden
	case "rate", "quota", "busy":
		return http.StatusTooManyRequests
	}
	return http.StatusServiceUnavailable
}

// ScopeChallenge returns RFC 6750's challenge for a token that lacks one of scopes.
// It leaves out a list that could overflow a proxy's buffer, or that holds a token.
func ScopeChallenge(scopes []string) string {
	const challenge, longestList = BearerChallenge + `, error="insufficient_scope"`, 512
	list := strings.Join(scopes, " ")
	needsEscape := func(r rune) bool { return r < ' ' || r > '~' || r == '"' || r == '\\' }
	if list == "" || len(list) > longestList ||
		strings.Contains(list, secret.Prefix) || strings.ContainsFunc(list, needsEscape) {
		return challenge
	}
	return challenge + `, scope="` + list + `"`
}

// Seconds returns the first whole second at which wait is over, and at least 1.
func Seconds(wait time.Duration) int64 { return int64(max((wait+time.Second-1)/time.Second, 1)) }

// RetryAfter returns the value of a Retry-After header.
func RetryAfter(wait time.Duration) string { return strconv.FormatInt(Seconds(wait), 10) }
