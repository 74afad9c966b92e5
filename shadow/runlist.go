package shadow

import (
	"bufio"
	"bytes"
	"io"
	"slices"
	"sync"
	"sync/atomic"
)

// runSize is the usual length of a run's text, and so about how much an edit
// has to parse. Runs are between a quarter of it and twice it, unless a file or
// a line forces otherwise.
var runSize = 16 << 10

// A runList builds a snapshot's runs from old runs and new lines, in order.
type runList struct {
	runs  []*run
	lines []byte // not yet in a run
}

// keep appends a run of an earlier snapshot. It joins a short run to the new
// lines before it, or many edits would leave the file in crumbs.
func (l *runList) keep(r *run) {
	if len(l.lines) > 0 && min(len(l.lines), len(r.text)) < runSize/4 {
		l.lines = append(l.lines, r.text...)
		l.cutLong()
		return
	}
	l.cut(len(l.lines))
	l.runs = append(l.runs, r)
}

// cutLong must be called after appending to l.lines, which must end with a whole line.
func (l *runList) cutLong() {
	for len(l.lines) >= 2*runSize {
		l.cut(runSize + bytes.IndexByte(l.lines[runSize:], '\n') + 1)
	}
}

// cut makes a run of the first n bytes of l.lines.
func (l *runList) cut(n int) {
	if n > 0 {
		l.runs = append(l.runs, &run{text: string(l.lines[:n])})
		l.lines = slices.Delete(l.lines, 0, n)
	}
}

// finish parses the new runs. It reports false unless all of the text is in tokend's layout.
func (l *runList) finish() ([]*run, bool) {
	if last := len(l.runs) - 1; len(l.lines) > 0 && last >= 0 && min(len(l.lines), len(l.runs[last].text)) < runSize/4 {
		l.lines, l.runs = append([]byte(l.runs[last].text), l.lines...), l.runs[:last]
		l.cutLong()
	}
	l.cut(len(l.lines))

	var failed atomic.Bool
	unparsed := slices.DeleteFunc(slices.Clone(l.runs), func(r *run) bool { return r.entries != nil })
	forEachRun(unparsed, func(r *run) {
		if !failed.Load() && !r.parse() {
			failed.Store(true)
		}
	})
	ok := !failed.Load()
	for i := 1; ok && i < len(l.runs); i++ {
		ok = l.runs[i-1].lastID() < l.runs[i].firstID()
	}
	return l.runs, ok
}

var lineReaders = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, 256<<10) }}

// readRuns reads entries' lines. Where they are, byte for byte, those of an
// earlier run, it reuses that run and so parses nothing. It reports false if
// reading fails, or the lines are not in tokend's layout.
func readRuns(lines io.Reader, earlier []*run) ([]*run, bool) {
	buffer := lineReaders.Get().(*bufio.Reader)
	buffer.Reset(lines)
	defer lineReaders.Put(buffer)
	defer buffer.Reset(nil)
	longest := 0
	for _, r := range earlier {
		longest = max(longest, len(r.text))
	}
	in := bufio.NewReaderSize(buffer, longest) // buffer itself, unless a very long line needs more

	list := runList{runs: make([]*run, 0, len(earlier)+1)}
	for {
		if len(earlier) > 0 && skipText(in, earlier[0].text) {
			list.keep(earlier[0])
			earlier = earlier[1:]
			continue
		}
		if _, err := in.Peek(1); err == io.EOF {
			return list.finish()
		}
		// This line differs. Read it, and skip the runs that it comes after.
		start := len(list.lines)
		part, err := in.ReadSlice('\n')
		for ; err == bufio.ErrBufferFull; part, err = in.ReadSlice('\n') {
			list.lines = append(list.lines, part...)
		}
		list.lines = append(list.lines, part...)
		line := list.lines[start:]
		if err != nil || !bytes.HasPrefix(line, []byte(lineStart+`"`)) || !bytes.HasSuffix(line, []byte(lineEnd)) {
			return nil, false
		}
		if len(earlier) > 0 {
			for id := guessID(line); len(earlier) > 0 && earlier[0].firstID() <= string(id); {
				earlier = earlier[1:]
			}
		}
		list.cutLong()
	}
}

// skipText consumes text if that is what comes next. It looks further ahead only
// while that matches, or each new line before a long run would move the whole buffer.
func skipText(in *bufio.Reader, text string) bool {
	for matched := 0; matched < len(text); {
		end := min(max(64, 2*matched), len(text))
		if next, _ := in.Peek(end); len(next) < end || string(next[matched:]) != text[matched:end] {
			return false
		}
		matched = end
	}
	_, _ = in.Discard(len(text)) // they are in the buffer
	return true
}

// guessID returns the id of a line that has not been checked yet. A wrong guess costs only time.
func guessID(line []byte) []byte {
	name, _, _ := bytes.Cut(line[len(lineStart):], []byte(`"`+afterName))
	if bytes.IndexByte(name, '\\') < 0 {
		return name[min(1, len(name)):]
	}
	var id string
	_ = decodeString(string(name)+`"`, &id)
	return []byte(id)
}
