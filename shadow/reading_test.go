package shadow

import (
	"testing"
	"time"
)

func TestASlowReadingDoesNotUseUpTheGrace(t *testing.T) {
	bad := time.Now()
	within, after := bad.Add(badFileGrace-1), bad.Add(badFileGrace)
	for name, test := range map[string]struct {
		reading reading
		now     time.Time
		want    bool
	}{
		"began within, ended after": {reading{began: within}, after, false},
		"began after":               {reading{began: after}, after, true},
		"unchanged, asked within":   {reading{began: within, settled: true}, within, false},
		"unchanged, asked after":    {reading{began: within, settled: true}, after, true},
	} {
		if test.reading.badSince = bad; test.reading.outlastsGrace(test.now) != test.want {
			t.Errorf("%s: want %v", name, test.want)
		}
	}
}
