package shadow

import (
	"bufio"
	"strings"
	"testing"
	"testing/iotest"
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

func TestSkipTextLooksNoFurtherThanItMust(t *testing.T) {
	text := strings.Repeat("a long run ", 100_000)
	source := strings.NewReader("a new line\n" + text)
	in := bufio.NewReaderSize(iotest.OneByteReader(source), len(text))
	if skipText(in, text) || in.Buffered() > 100 {
		t.Fatalf("it matched, or read %d bytes ahead", in.Buffered())
	}
	if _, err := in.ReadSlice('\n'); err != nil || skipText(in, text[:len(text)-1]+"!") || !skipText(in, text) || skipText(in, text) {
		t.Errorf("the text must match once, and only when whole: %v", err)
	}
}
