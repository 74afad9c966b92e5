//go:build !race

// The race detector makes a sync.Pool drop items, which adds allocations.

package importfile

import (
	"runtime"
	"strings"
	"testing"
)

func TestAHugeLineIsRefusedBeforeItIsSplit(t *testing.T) {
	const size, tooLong = 16 << 20, "line 2: it is longer"
	for name, c := range map[string]struct {
		read              reader
		start, unit, want string
	}{
		"commas":          {CSV, "id,token\n", ",", tooLong},
		"before a header": {CSV, "\n", ",", tooLong},
		"one list":        {CSV, "id,scopes\na,", "a ", tooLong},
		"a row of lines":  {CSV, "id,token\n", "\"\n\",", tooLong},
		"the same, tabs":  {CSV, "id\ttoken\n", "\"\n\"\t", tooLong},
		"htpasswd":        {Htpasswd, "\na:", ":", tooLong},
		"dovecot":         {Dovecot, "\na:b::::::allow_nets=", ",", tooLong},
		"pgbouncer":       {PgBouncer, "\n", `"`, tooLong},
		"kafka":           {Kafka, "\na ", ",", tooLong},
		"user.cfg":        {withTokens("null"), "user: a@pbs\n\tcomment ", "a", tooLong},
		"token.shadow":    {withUserCfg(""), "{", `"a":0,`, "the file has more than"},
	} {
		data := []byte(c.start + strings.Repeat(c.unit, size/len(c.unit)))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := c.read(data)
		runtime.ReadMemStats(&after)
		if used := after.TotalAlloc - before.TotalAlloc; err == nil || !strings.HasPrefix(err.Error(), c.want) || used > 16*size {
			t.Errorf("%s: got %.100v after allocating %d MiB", name, err, used>>20)
		}
	}
}
