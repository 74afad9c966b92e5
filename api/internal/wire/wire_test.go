package wire

import (
	"encoding/json"
	"testing"
	"time"
)

func TestVerdictJSON(t *testing.T) {
	expires := time.Date(2027, 3, 25, 10, 0, 0, 0, time.UTC)
	for want, verdict := range map[string]Verdict{
		`{"valid":true,"id":"ci","scopes":[]}`:                                     {Valid: true, ID: "ci", Scopes: []string{}},
		`{"valid":true,"id":"ci","scopes":["a"],"expires":"2027-03-25T10:00:00Z"}`: {Valid: true, ID: "ci", Scopes: []string{"a"}, Expires: expires},
		`{"valid":false,"reason":"scope"}`:                                         {Reason: "scope"},
	} {
		if got, err := json.Marshal(verdict); err != nil || string(got) != want {
			t.Errorf("got %s, %v; want %s", got, err, want)
		}
	}
}
