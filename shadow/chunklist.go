package shadow

import (
	"bufio"
	"bytes"
	"io"
	"slices"
	"sync"
	"sync/atomic"
)

// chunkSize is the usual length of a chunk's text, and so about how much an edit
// has to parse. Chunks are between a quarter of it and twice it, unless a file or
// a line forces otherwise.
var chunkSize = 16 << 10

// A chunkList builds a snapshot's chunks from old chunks and new lines, in order.
type chunkList struct {
	chunks []*chunk
	lines  []byte // not yet in a chunk
}

// keep appends a chunk of an earlier snapshot. It joins a short chunk to the new lines
// before it, or many edits would leave many tiny chunks.
func (l *chunkList) keep(r *chunk) {
	if len(l.lines) > 0 && min(len(l.lines), len(r.text)) < chunkSize/4 {
		l.lines = append(l.lines, r.text...)
		l.cutLong()
		return
	}
	l.cut(len(l.lines))
	l.chunks = append(l.chunks, r)
}

// cutLong must be called after appending to l.lines, which must end with a whole line.
func (l *chunkList) cutLong() {
	for len(l.lines) >= 2*chunkSize {
		l.cut(chunkSize + bytes.IndexByte(l.lines[chunkSize:], '\n') + 1)
	}
}

// cut makes a chunk of the first n bytes of l.lines.
func (l *chunkList) cut(n int) {
	if n > 0 {
		l.chunks = append(l.chunks, &chunk{text: string(l.lines[:n])})
		l.lines = slices.Delete(l.lines, 0, n)
	}
}

// finish parses the new chunks. It reports false unless all of the text is in tokend's layout.
func (l *chunkList) finish() ([]*chunk, bool) {
	if last := len(l.chunks) - 1; len(l.lines) > 0 && last >= 0 && min(len(l.lines), len(l.chunks[last].text)) < chunkSize/4 {
		l.lines, l.chunks = append([]byte(l.chunks[last].text), l.lines...), l.chunks[:last]
		l.cutLong()
	}
	l.cut(len(l.lines))

	var failed atomic.Bool
	unparsed := slices.DeleteFunc(slices.Clone(l.chunks), func(r *chunk) bool { return r.entries != nil })
	forEachChunk(unparsed, func(r *chunk) {
		if !failed.Load() && !r.parse() {
			failed.Store(true)
		}
	})
	ok := !failed.Load()
	for i := 1; ok && i < len(l.chunks); i++ {
		ok = l.chunks[i-1].lastID() < l.chunks[i].firstID()
	}
	return l.chunks, ok
}

var lineReaders = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, 256<<10) }}

// readChunks reads entries' lines. Where they are, byte for byte, those of an
// earlier chunk, it reuses that chunk and so parses nothing. It reports false if
// reading fails, or the lines are not in tokend's layout.
func readChunks(lines io.Reader, earlier []*chunk) ([]*chunk, bool) {
	buffer := lineReaders.Get().(*bufio.Reader)
	buffer.Reset(lines)
	defer lineReaders.Put(buffer)
	defer buffer.Reset(nil)
	longest := 0
	for _, r := range earlier {
		longest = max(longest, len(r.text))
	}
	in := bufio.NewReaderSize(buffer, longest) // buffer itself, unless a very long line needs more

	list := chunkList{chunks: make([]*chunk, 0, len(earlier)+1)}
	for {
		if len(earlier) > 0 && skipText(in, earlier[0].text) {
			list.keep(earlier[0])
			earlier = earlier[1:]
			continue
		}
		if _, err := in.Peek(1); err == io.EOF {
			return list.finish()
		}
		// This line differs. Read it, and skip the chunks that it comes after.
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
// while that matches, or each new line before a long chunk would move the whole buffer.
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
