package transport

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"

	"github.com/valyala/fasthttp"
)

// maxChunkedBytes bounds a chunked body together with its framing and trailers.
const maxChunkedBytes = 2 * MaxBodyBytes

// A badRequest cannot be read. fasthttp's own errors quote the request, secret
// and all, so only their kind is kept.
type badRequest struct {
	status int
	cause  string
}

func (b *badRequest) Error() string { return b.cause }

var (
	errIncomplete = errors.New("the request has not all arrived")

	errMalformed    = &badRequest{http.StatusBadRequest, "not a well-formed HTTP/1.1 request"}
	errLongBody     = &badRequest{http.StatusRequestEntityTooLarge, "the body is larger than 64 KiB"}
	errLongHeaders  = &badRequest{http.StatusRequestHeaderFieldsTooLarge, "the headers are larger than 64 KiB"}
	errTooManyLines = &badRequest{http.StatusRequestHeaderFieldsTooLarge, "there are more than 1,024 header lines, or lines like them in the body"}
)

// A parser has fasthttp read requests from memory.
type parser struct {
	bodyPath string
	source   source
	reader   *bufio.Reader // of source; its size is the limit on headers
	uri      fasthttp.URI
}

// A source is the input so far. Where a socket would block, it fails. It gives
// sourcePiece bytes at a time, which is how far a request can get past the limit
// on lines before fasthttp is stopped.
type source struct {
	input []byte
	given int
	ended bool  // nothing will follow input
	err   error // errIncomplete or errTooManyLines, once Read has failed with it
}

const sourcePiece = 4 << 10

func (s *source) Read(p []byte) (int, error) {
	switch {
	case tooManyLines(s.input[:s.given]):
		s.err = errTooManyLines
	case s.given < len(s.input):
		n := copy(p[:min(len(p), sourcePiece)], s.input[s.given:])
		s.given += n
		return n, nil
	case s.ended:
		return 0, io.EOF
	default:
		s.err = errIncomplete
	}
	return 0, s.err
}

func newParser(bodyPath string) *parser {
	p := &parser{bodyPath: bodyPath}
	p.reader = bufio.NewReaderSize(&p.source, MaxHeaderBytes)
	return p
}

// parse reads the first request of input into x. Its error is errIncomplete, a
// *badRequest, or io.EOF if the input has ended and there is nothing to answer.
func (p *parser) parse(x *exchange, input []byte, ended bool) error {
	p.source = source{input: input, ended: ended}
	p.reader.Reset(&p.source)
	consumed := func() int { return p.source.given - p.reader.Buffered() }

	if err := x.header.Read(p.reader); err != nil {
		if x.seen = p.source.given; !couldBeHTTP(input) {
			return errMalformed
		}
		return p.explain(err)
	}
	x.size = consumed()
	if x.seen = x.size; tooManyLines(input[:x.size]) {
		return errTooManyLines
	}
	x.Method, x.closing = x.header.Method(), x.header.ConnectionClose()
	if err := p.parseTarget(x); err != nil {
		return errMalformed
	}

	const chunked = -1
	length := x.header.ContentLength()
	x.unread = length > 0 || hasTransferEncoding(&x.header)
	switch {
	case x.unread && (string(x.Path) != p.bodyPath || length <= 0 && length != chunked):
		x.closing = true // so that a body which does come is not read as the next request
		return nil
	case length > MaxBodyBytes:
		return errLongBody
	}
	x.expectsContinue = x.header.IsHTTP11() && bytes.EqualFold(x.header.PeekCanonical([]byte("Expect")), []byte("100-continue"))
	switch {
	case length == chunked:
		err := p.parseChunks(x, input)
		x.size = consumed()
		return err
	case x.size+length > len(input) && ended:
		return errMalformed
	case x.size+length > len(input):
		return errIncomplete
	case length > 0:
		x.Body, x.size = input[x.size:x.size+length], x.size+length
	}
	return nil
}

// parseTarget also takes the absolute form, "http://host/path", as RFC 9112 requires.
func (p *parser) parseTarget(x *exchange) error {
	host, target := x.header.Host(), x.header.RequestURI()
	checked := target
	if len(host) > 0 && target[0] == '/' {
		checked = target[:1] // only the host is left to check, and fasthttp remembers the last
	}
	if err := p.uri.Parse(host, checked); err != nil || bytes.IndexByte(host, '@') >= 0 {
		return errMalformed
	}
	if target[0] != '/' {
		scheme, rest, absolute := bytes.Cut(target, []byte("://"))
		if !absolute { // "*", or the host of a CONNECT
			rest = target
		}
		end := bytes.IndexAny(rest, "/?#")
		if end < 0 {
			end = len(rest)
		}
		if end == 0 || bytes.IndexByte(rest[:end], '@') >= 0 {
			return errMalformed
		}
		if absolute && (bytes.EqualFold(scheme, []byte("http")) || bytes.EqualFold(scheme, []byte("https"))) {
			target = rest[end:]
		}
	}
	x.Path, x.Query, _ = bytes.Cut(target, []byte("?"))
	return nil
}

// parseChunks reads into a request of its own, so that no trailer can pass for a header.
func (p *parser) parseChunks(x *exchange, input []byte) error {
	var chunks fasthttp.Request
	err := chunks.ReadBody(p.reader, -1, MaxBodyBytes)
	if err == nil {
		if err = chunks.Header.ReadTrailer(p.reader); errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		}
	}
	switch {
	case err == nil:
		x.Body = chunks.Body()
		return nil
	case p.source.err == errIncomplete && len(input)-x.size > maxChunkedBytes:
		return errLongBody
	case err == io.EOF && x.expectsContinue: // "100 Continue" promises a final reply
		return errMalformed
	}
	return p.explain(err)
}

func (p *parser) explain(err error) error {
	_, longHeaders := errors.AsType[*fasthttp.ErrSmallBuffer](err)
	switch {
	case longHeaders:
		return errLongHeaders
	case p.source.err != nil:
		return p.source.err
	case errors.Is(err, fasthttp.ErrBodyTooLarge):
		return errLongBody
	case err == io.EOF: // only empty lines, or an end between two chunks
		return io.EOF
	}
	return errMalformed
}

// couldBeHTTP looks for bytes that no request line has, so that a client which
// speaks TLS, and will never end the line, is told so at once.
func couldBeHTTP(input []byte) bool {
	inMethod := true
	for _, b := range bytes.TrimLeft(input, "\r\n") {
		switch {
		case b == '\r', b == '\n':
			return true
		case b < ' ', b == 0x7f, b > 0x7f && inMethod:
			return false
		case b == ' ':
			inMethod = false
		}
	}
	return true
}

// tooManyLines counts header and trailer lines, each of which has a colon.
// fasthttp has no such limit, and spends some 70 bytes on the shortest line.
func tooManyLines(text []byte) bool {
	const most = MaxHeaderLines + 2 // with the request line and the empty one
	return len(text) > most && bytes.Count(text, []byte("\n")) > most && bytes.Count(text, []byte(":")) > MaxHeaderLines
}

// hasTransferEncoding reads the raw lines, because fasthttp forgets "identity".
func hasTransferEncoding(h *fasthttp.RequestHeader) bool {
	const name = "Transfer-Encoding:"
	for line := range bytes.Lines(h.RawHeaders()) {
		if len(line) > len(name) && line[len(name)-1] == ':' && bytes.EqualFold(line[:len(name)], []byte(name)) {
			return true
		}
	}
	return false
}
