package shadow

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const formatVersion = 1

var (
	errEmpty  = errors.New("the file is empty")
	errSyntax = errors.New("not valid JSON")
)

// Parse reads the bytes of a token.shadow, tokend's own or the flat one of
// Proxmox Backup Server. Errors give a line and column where there is one.
func Parse(data []byte) (*Snapshot, error) {
	return parse(bytes.NewReader(data), bytes.NewReader(data), sha256.Sum256(data), &Snapshot{})
}

// parse takes the entries whose text has not changed from earlier, which spares
// their decoding and a second copy in memory. data has the bytes of stream, and
// is read only to give an error its line and column.
func parse(stream io.Reader, data io.ReaderAt, digest [sha256.Size]byte, earlier *Snapshot) (*Snapshot, error) {
	p := parser{
		data:     data,
		dec:      jsontext.NewDecoder(text(stream), lenient...),
		earlier:  earlier,
		snapshot: &Snapshot{digest: digest, byID: make(map[string]*Entry, earlier.Len())},
	}
	if err := p.file(); err != nil {
		return nil, err
	}
	p.snapshot.index()
	return p.snapshot, nil
}

// text decodes data by its byte order mark, if it has one.
func text(data io.Reader) io.Reader {
	return transform.NewReader(data, unicode.BOMOverride(transform.Nop))
}

type parser struct {
	data     io.ReaderAt
	dec      *jsontext.Decoder
	earlier  *Snapshot
	snapshot *Snapshot

	hasVersion, hasTokens bool
	hasFlatHash           bool  // some top-level value is a string, as in Proxmox's file
	unknownField          error // the first top-level field that is not tokend's
}

func (p *parser) file() error {
	first, err := p.dec.ReadToken()
	switch {
	case err == io.EOF:
		return errEmpty
	case err != nil:
		return p.syntaxError(err)
	case first.Kind() == '{':
		if err := p.members(p.topLevelField); err != nil {
			return err
		}
	case first.Kind() != 'n': // Proxmox writes null for no tokens
		return p.errorAt(0, errors.New("the file must hold a JSON object"))
	}
	end := p.dec.InputOffset()
	if _, err := p.dec.ReadToken(); err != io.EOF {
		return p.errorAt(end, errors.New("not valid JSON: text follows the end of the object"))
	}

	switch {
	case !p.hasVersion && !p.hasTokens && (p.hasFlatHash || p.unknownField == nil):
		p.snapshot.proxmox = true
	case p.unknownField != nil:
		return p.unknownField
	case !p.hasVersion:
		return errors.New(`the field "version" is missing`)
	case !p.hasTokens:
		return errors.New(`the field "tokens" is missing`)
	}
	return nil
}

// members calls member with the JSON text and offset of each name, until the
// open object ends. member must read the value.
func (p *parser) members(member func(name string, offset int64) error) error {
	for p.dec.PeekKind() != '}' {
		name, err := p.dec.ReadValue()
		if err != nil {
			return p.syntaxError(err)
		}
		if err := member(string(name), p.dec.InputOffset()-int64(len(name))); err != nil {
			return err
		}
	}
	_, err := p.dec.ReadToken()
	return p.syntaxError(err)
}

func (p *parser) topLevelField(name string, offset int64) error {
	var field string
	_ = decodeString(name, &field) // a name that cannot be decoded is unknown
	switch {
	case field == "version" && !p.hasVersion:
		p.hasVersion = true
		return p.version(offset)
	case field == "tokens" && !p.hasTokens:
		p.hasTokens = true
		open, err := p.dec.ReadToken()
		if err != nil {
			return p.syntaxError(err)
		}
		if open.Kind() != '{' {
			return p.errorAt(offset, errors.New(`"tokens" must be an object`))
		}
		return p.members(p.entry)
	case field == "version" || field == "tokens":
		return p.errorAt(offset, fmt.Errorf("%q is given twice", field))
	}

	// Only the end of the file shows whether this is a fault or one of Proxmox's tokens.
	if p.unknownField == nil {
		p.unknownField = p.errorAt(offset, errors.New(`unknown top-level field; there are only "version" and "tokens"`))
	}
	value, err := p.dec.ReadValue()
	if err != nil {
		return p.syntaxError(err)
	}
	p.hasFlatHash = p.hasFlatHash || value.Kind() == '"'
	return p.add(parseEntry(name, `{"hash": `+string(value)+`}`), offset)
}

func (p *parser) version(offset int64) error {
	value, err := p.dec.ReadValue()
	if err != nil {
		return p.syntaxError(err)
	}
	switch version, _ := strconv.ParseFloat(string(value), 64); {
	case version == formatVersion:
		return nil
	case version > formatVersion:
		return p.errorAt(offset, fmt.Errorf("the version is newer than %d, the newest that this tokend reads; upgrade tokend", formatVersion))
	}
	return p.errorAt(offset, fmt.Errorf(`"version" must be the number %d`, formatVersion))
}

func (p *parser) entry(name string, offset int64) error {
	value, err := p.dec.ReadValue()
	if err != nil {
		return p.syntaxError(err)
	}
	e := p.earlier.byID[name[1:len(name)-1]]
	if e == nil || e.fault != nil || e.name != name || e.value != string(value) {
		e = parseEntry(name, string(value))
	}
	return p.add(e, offset)
}

func parseEntry(name, value string) *Entry {
	t, fault := decodeToken(name, value)
	return newEntry(t, name, value, fault)
}

func (p *parser) add(e *Entry, offset int64) error {
	if p.snapshot.byID[e.id] != nil {
		return p.errorAt(offset, errors.New("this id is in the file twice"))
	}
	p.snapshot.byID[e.id] = e
	p.snapshot.entries = append(p.snapshot.entries, e)
	return nil
}

// syntaxError keeps only the position of err, whose message quotes the file.
func (p *parser) syntaxError(err error) error {
	if err == nil {
		return nil
	}
	offset := p.dec.InputOffset()
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		offset = cmp.Or(syntax.ByteOffset, offset)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return p.errorAt(offset, fmt.Errorf("%w: the file ends too early", errSyntax))
	}
	return p.errorAt(offset, fmt.Errorf("%w: look for a stray or missing comma, quote or bracket, or a comment", errSyntax))
}

func (p *parser) errorAt(offset int64, cause error) error {
	before := bufio.NewReader(io.LimitReader(text(io.NewSectionReader(p.data, 0, math.MaxInt64)), offset))
	line, column := 1, 1
	for r, _, err := before.ReadRune(); err == nil; r, _, err = before.ReadRune() {
		if column++; r == '\n' {
			line, column = line+1, 1
		}
	}
	return fmt.Errorf("line %d, column %d: %w", line, column, cause)
}
