package wire

import (
	"slices"
	"testing"
	"time"
)

func TestScopeChallenge(t *testing.T) {
	const bare = `Bearer realm="tokend", error="insufficient_scope"`
	if got := ScopeChallenge([]string{"read", "repo:write"}); got != bare+`, scope="read repo:write"` {
		t.Errorf("got %s", got)
	}
	for _, scopes := range [][]string{nil, {`a"b`}, {"a\r\nb"}, {"tkd_abc"}, slices.Repeat([]string{"read"}, 200)} {
		if got := ScopeChallenge(scopes); got != bare {
			t.Errorf("%q gives %s", scopes, got)
		}
	}
}

func TestRetryAfterRoundsUp(t *testing.T) {
	for wait, want := range map[time.Duration]string{0: "1", 1: "1", time.Second: "1", time.Second + 1: "2", 24 * time.Hour: "86400"} {
		if got := RetryAfter(wait); got != want {
			t.Errorf("%v gives %s, want %s", wait, got, want)
		}
	}
}
