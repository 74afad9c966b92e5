package shadow_test

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

// Entries that are alike share their decoded fields. Each must still give its own
// values, also where one is spelled with escapes or does not fit the usual place.
func TestEntryAgreesWithItsToken(t *testing.T) {
	var members []string
	for i, expires := range []string{
		"2030-01-01T00:00:00Z", "2031-01-01T00:00:00Z", "2030-01-01T00:00:00.5Z", "2030-01-01T00:00:00+02:00",
		"2999-01-01T00:00:00Z", "1970-01-01T00:00:00Z", "1969-01-01T00:00:00Z",
	} {
		for j, spelling := range []string{"a", "b", `\u0061`} {
			members = append(members, fmt.Sprintf(
				`"%[1]s%[2]d%[3]d": {"key": "%[1]s%[2]d%[3]d000000000", "hash": "$sha256$%[1]s%063[2]d", "scopes": ["%[1]s"], `+
					`"expires": %[4]q, "owner": "%[1]s-%[2]d", "meta": {"n": %[2]d}}`, spelling, i, j, expires))
		}
	}
	snapshot := parse(t, file(members...))
	for e := range snapshot.All() {
		token := e.Token()
		c, ok := e.Credential(token.Current.Key, time.Now())
		if !ok || c != token.Current || c.Key[:3] != e.ID() || snapshot.ByID(token.ID) != e || !e.Expires().Equal(token.Expires) ||
			e.Owner() != token.Owner || e.Scopes() != token.Scopes[0] || e.Meta("n") != e.ID()[1:2] {
			t.Errorf("%s: the entry does not give the values of %s", token.ID, e.JSON())
		}
	}
}

func TestATokenInUseCostsLittleMoreThanItsLine(t *testing.T) {
	const tokens = 20_000
	members := make([]string, tokens)
	for i := range members {
		members[i] = fmt.Sprintf(`"t%05[1]d": {"key": "%012[1]d", "hash": "$sha256$%064[1]d", "scopes": ["read", "write"], `+
			`"expires": "%[2]s", "owner": "o%[1]d"}`, i, sampleCreated.Add(time.Duration(i)*time.Second).Format(time.RFC3339))
	}
	text := []byte(file(members...))
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // the second empties the pools
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	before := heap()
	snapshot, err := shadow.Parse(text)
	must(t, err)
	for e := range snapshot.All() {
		if !strings.HasPrefix(e.Owner(), "o") || e.Fault(sampleCreated) != nil {
			t.Fatalf("%s is locked", e.ID())
		}
	}
	if extra := (heap() - before - len(text)) / tokens; extra > 100 {
		t.Errorf("a token costs %d bytes beside its line", extra)
	}
	runtime.KeepAlive(snapshot)
	runtime.KeepAlive(text)
	runtime.KeepAlive(members)
}
