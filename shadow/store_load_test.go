package shadow

import (
	"bufio"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/sys/unix"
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

func TestAStatIsAtRestOnlyIfNoChangeCouldHideBehindIt(t *testing.T) {
	renamed := time.Unix(1000, 123_456_789)
	for name, test := range map[string]struct {
		ctime         time.Time
		written, tick time.Duration // from ctime
		want          bool
	}{
		"written long before, a tick later":  {renamed, -30 * time.Millisecond, 1, true},
		"in the tick of the change":          {renamed, -time.Hour, 0, false},
		"a write may still be copying":       {renamed, -29 * time.Millisecond, 1, false},
		"the mtime is in the future":         {renamed, time.Hour, 1, false},
		"the filesystem counts milliseconds": {renamed.Truncate(time.Millisecond), -time.Hour, 4 * time.Millisecond, false},
		"the filesystem counts seconds":      {renamed.Truncate(time.Second), -time.Hour, time.Second, false},
	} {
		at := func(d time.Duration) unix.Timespec { return unix.NsecToTimespec(test.ctime.Add(d).UnixNano()) }
		if (fileStat{ctime: at(0), mtime: at(test.written)}).isAtRest(test.ctime, at(test.tick)) != test.want {
			t.Errorf("%s: want %v", name, test.want)
		}
	}
}
