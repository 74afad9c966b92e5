package shadow

import (
	"bytes"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/shadow/internal/crypt"
)

// The text around the name and the value of an entry's line.
const (
	lineStart = "    "
	afterName = ": "
	lineEnd   = ",\n"
)

func appendLine(dst []byte, name, value string) []byte {
	for _, part := range [...]string{lineStart, name, afterName, value, lineEnd} {
		dst = append(dst, part...)
	}
	return dst
}

// A chunk is about a hundred consecutive lines of a file, one entry on each.
// Snapshots share the chunks that an edit has not touched. A chunk never changes
// once it is parsed.
type chunk struct {
	text    string
	entries []Entry                  // sorted by id; nil until the chunk is parsed
	lookups []lookup                 // what the chunk adds to a snapshot's index
	foreign bool                     // whether it has a foreign token
	decoded []atomic.Pointer[fields] // for each entry, once it has been asked about

	tokens   int         // how many of the entries are tokens
	prefixes []string    // of its issuers and kept prefixes
	owned    []ownership // for each entry that names an owner

	summarized sync.Once
	summary    summary
}

// An ownership holds the hash of an owner's id, and the index of an entry that names it.
type ownership struct {
	owner uint32
	entry int32
}

func (r *chunk) firstID() string { return r.entries[0].id }
func (r *chunk) lastID() string  { return r.entries[len(r.entries)-1].id }

// A chunkParser holds the buffers that parsing a chunk needs.
type chunkParser struct {
	json  bytes.Buffer
	dec   jsontext.Decoder
	names []string
}

var runParsers = sync.Pool{New: func() any { return new(chunkParser) }}

// parse checks the syntax of the chunk's text and finds its entries. It reports
// false unless the text is exactly what tokend would write: one entry a line, in
// the order of their ids.
func (r *chunk) parse() bool {
	p := runParsers.Get().(*chunkParser)
	defer runParsers.Put(p)
	// The limit on nesting counts from the top of the file, so the lines are put as deep as they are there.
	const opening = `{"":{`
	p.json.Reset()
	p.json.WriteString(opening)
	p.json.WriteString(r.text)
	p.dec.Reset(&p.json, lenient...)
	for range len(`{"{`) {
		if _, err := p.dec.ReadToken(); err != nil {
			return false
		}
	}
	// next reads a name or a value, which must come straight after gap.
	var end int
	next := func(gap string) (start int, ok bool) {
		gapStart := end
		value, err := p.dec.ReadValue()
		end = int(p.dec.InputOffset()) - len(opening)
		start = end - len(value)
		return start, err == nil && r.text[gapStart:start] == gap
	}

	lines := strings.Count(r.text, "\n")
	r.entries, r.lookups = make([]Entry, lines), make([]lookup, 0, lines)
	r.decoded = make([]atomic.Pointer[fields], lines)
	gap := lineStart
	for i := range r.entries {
		nameAt, isName := next(gap)
		valueAt, isValue := next(afterName)
		if !isName || !isValue {
			return false
		}
		e := &r.entries[i]
		*e = Entry{chunk: r, index: int32(i), nameAt: uint32(nameAt), valueAt: uint32(valueAt), end: uint32(end)}
		_ = decodeString(e.name(), &e.id) // a name that is not UTF-8 locks its entry
		e.id = strings.Clone(e.id)        // callers keep ids, which must not keep the chunk in memory
		if i > 0 && r.entries[i-1].id >= e.id {
			return false
		}
		o := outline{names: p.names[:0]}
		o.read(e.JSON(), false)
		r.index(e, o)
		p.names = o.names
		gap = lineEnd + lineStart
	}
	// There are as many entries as line ends, so no value spans two lines.
	return r.text[end:] == lineEnd && !strings.Contains(r.text, "\r")
}

// index records what the snapshot needs in order to find e.
func (r *chunk) index(e *Entry, o outline) {
	slices.Sort(o.names)
	for _, name := range slices.Compact(o.names) {
		r.lookups = append(r.lookups, lookup{hashName(name), e})
		r.foreign = r.foreign || crypt.LooksForeign(name)
	}
	r.prefixes = append(r.prefixes, o.prefixes...)
	switch e.kind = o.kind; e.kind {
	case KindToken:
		r.tokens++
	case KindOwner:
		r.lookups = append(r.lookups, lookup{hashName(e.id) + ownerSalt, e})
	}
	if prefix, kept := strings.CutPrefix(e.id, keptPrefixID); kept {
		r.prefixes = append(r.prefixes, prefix)
	}
	if o.owner != "" {
		r.owned = append(r.owned, ownership{uint32(hashName(o.owner)), e.index})
	}
}

// forEachChunk calls work for every chunk, on all cores if there are many.
func forEachChunk(chunks []*chunk, work func(*chunk)) {
	const runsPerWorker = 16 // fewer are not worth a goroutine
	var taken atomic.Int64
	drain := func() {
		for i := int(taken.Add(1)); i <= len(chunks); i = int(taken.Add(1)) {
			work(chunks[i-1])
		}
	}
	var workers sync.WaitGroup
	for range min(len(chunks)/runsPerWorker, runtime.GOMAXPROCS(0)-1) {
		workers.Go(drain)
	}
	drain()
	workers.Wait()
}

// differingChunks returns the chunks that only before has, and those that only after has.
func differingChunks(before, after []*chunk) (removed, added []*chunk) {
	for len(before) > 0 && len(after) > 0 {
		switch {
		case before[0] == after[0]:
			before, after = before[1:], after[1:]
		case before[0].firstID() <= after[0].firstID():
			removed, before = append(removed, before[0]), before[1:]
		default:
			added, after = append(added, after[0]), after[1:]
		}
	}
	return append(removed, before...), append(added, after...)
}
