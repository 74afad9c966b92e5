package shadow

import (
	"testing"
	"time"
)

func TestASlowLoadDoesNotUseUpTheGrace(t *testing.T) {
	bad := time.Now()
	within, after := bad.Add(badFileGrace-1), bad.Add(badFileGrace)
	for name, test := range map[string]struct {
		result loadResult
		now    time.Time
		want   bool
	}{
		"began within, ended after": {loadResult{began: within}, after, false},
		"began after":               {loadResult{began: after}, after, true},
		"unchanged, asked within":   {loadResult{began: within, settled: true}, within, false},
		"unchanged, asked after":    {loadResult{began: within, settled: true}, after, true},
	} {
		if test.result.badSince = bad; test.result.outlastsGrace(test.now) != test.want {
			t.Errorf("%s: want %v", name, test.want)
		}
	}
}
