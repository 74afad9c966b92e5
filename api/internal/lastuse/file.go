package lastuse

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

const (
	fileName      = "last-use.json"
	formatVersion = 1
	maxFileSize   = 512 << 20

	// The file is one JSON object. Its first line ends with tokensStart and has
	// all other fields, and each further line has one id, in order. So one id can
	// be found without parsing the rest. Any other layout is parsed whole.
	tokensStart = `,"tokens":{` + "\n"
	tokensEnd   = "\n}}\n"
	bufferSize  = 128 << 10 // holds a first line with maxPauses
)

// header is a History as it is on disk, without its tokens.
type header struct {
	History
	Pauses []pause `json:"pauses,omitempty"`
	// Tokens hides History.Tokens, so that the ids are streamed and not collected.
	Tokens tokenStream `json:"tokens,omitzero"`
}

// An eachToken is called with every id of a file. It must not keep use.
type eachToken func(id string, use jsontext.Value) error

type tokenStream struct {
	each      eachToken
	notObject bool // no error yet, since a newer version may be named later in the file
}

func (s *tokenStream) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	if s.notObject = dec.PeekKind() != '{'; s.notObject {
		return dec.SkipValue()
	}
	if _, err := dec.ReadToken(); err != nil {
		return err
	}
	for dec.PeekKind() != '}' {
		name, err := dec.ReadToken()
		if err != nil {
			return err
		}
		id := name.String()
		use, err := dec.ReadValue()
		if err == nil {
			err = s.each(id, use)
		}
		if err != nil {
			return err
		}
	}
	_, err := dec.ReadToken()
	return err
}

// Read reads the history that is saved in dir.
func Read(dir string) (*History, error) {
	tokens := make(map[string]Use)
	h, err := scanDir(dir, func(id string, text jsontext.Value) error {
		var use Use
		err := json.Unmarshal(text, &use)
		tokens[id] = use
		return err
	})
	if err != nil {
		return nil, err
	}
	h.Tokens = tokens
	return h, nil
}

// ReadOne is [Read] for one id. Its History knows nothing of any other.
func ReadOne(dir, id string) (*History, error) {
	f, err := open(dir)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	tokens := make(map[string]Use)
	h, err := scan(linesOf(f, id), f.Name(), func(other string, text jsontext.Value) (err error) {
		if other == id {
			var use Use
			err = json.Unmarshal(text, &use)
			tokens[id] = use
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	h.Tokens = tokens
	return h, nil
}

// linesOf returns the JSON of f without the lines of other ids. If f has another
// layout, or ends too soon, it returns all of it.
func linesOf(f *os.File, id string) io.Reader {
	whole := io.NewSectionReader(f, 0, maxFileSize)
	lines := bufio.NewReaderSize(f, bufferSize)
	line, _ := lines.ReadSlice('\n')
	name, err := jsontext.AppendQuote(nil, id)
	if err != nil || !bytes.HasSuffix(line, []byte(tokensStart)) {
		return whole
	}
	short := bytes.Clone(line)
	for {
		switch line, err := lines.ReadSlice('\n'); {
		case err != nil:
			return whole
		case bytes.HasPrefix(line, name):
			return bytes.NewReader(append(append(short, bytes.TrimRight(line, ",\n")...), tokensEnd...))
		case string(line) == tokensEnd[1:]:
			return bytes.NewReader(append(short, tokensEnd...))
		}
	}
}

func scanDir(dir string, each eachToken) (*History, error) {
	f, err := open(dir)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return scan(f, f.Name(), each)
}

// scan streams a file's ids to each, and returns the rest of its history.
func scan(r io.Reader, path string, each eachToken) (*History, error) {
	h := header{Tokens: tokenStream{each: each}}
	// To refuse a repeated name, the decoder would keep every id in memory.
	err := json.UnmarshalRead(bufio.NewReaderSize(r, bufferSize), &h, jsontext.AllowDuplicateNames(true))
	switch {
	case h.Version > formatVersion:
		return nil, fmt.Errorf("%s is from a newer tokend", path)
	case err != nil, h.Tokens.notObject, h.Version != formatVersion, h.Saved.IsZero():
		return nil, fmt.Errorf("%s is damaged", path)
	}
	h.pauses = h.Pauses
	return &h.History, nil
}

// open takes care because root reads from a directory that the daemon's user
// owns, where a link could lead anywhere and a FIFO would never end.
func open(dir string) (*os.File, error) {
	path := filepath.Join(dir, fileName)
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	switch {
	case err != nil:
	case !info.Mode().IsRegular():
		err = fmt.Errorf("%s is not a regular file", path)
	case info.Size() > maxFileSize:
		err = fmt.Errorf("%s is larger than 512 MiB", path)
	default:
		return f, nil
	}
	f.Close()
	return nil, err
}

// A fileWriter streams a history. Its first error is returned by close.
type fileWriter struct {
	out       *bufio.Writer
	separator string
	name      []byte
}

func newFileWriter(w io.Writer, h *History) (*fileWriter, error) {
	first, err := json.Marshal(header{History: *h, Pauses: h.pauses})
	if err != nil {
		return nil, err
	}
	out := bufio.NewWriterSize(w, bufferSize)
	out.Write(bytes.TrimSuffix(first, []byte("}")))
	out.WriteString(tokensStart)
	return &fileWriter{out: out}, nil
}

// add takes the ids in order. Each must be UTF-8.
func (w *fileWriter) add(id string, use jsontext.Value) {
	w.name, _ = jsontext.AppendQuote(w.name[:0], id)
	w.out.WriteString(w.separator)
	w.out.Write(w.name)
	w.out.WriteByte(':')
	w.out.Write(use)
	w.separator = ",\n"
}

func (w *fileWriter) close() error {
	w.out.WriteString(tokensEnd)
	return w.out.Flush()
}
