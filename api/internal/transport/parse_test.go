package transport

import (
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
)

func TestTargets(t *testing.T) {
	for target, want := range map[string]string{
		"/a?b": "/a b", "http://host/a?b=http://c/": "/a b=http://c/", "HTTPS://[::1]:1/a/../b": "/a/../b ", "http://host?/a": " /a",
		"http://host/a?b#c": "/a b#c", "http://host#/a": "#/a ", "//host/a": "//host/a ", "ftp://host/a": "ftp://host/a ",
		"http:///a": "400", "http://user@host/a": "400", "http://host%/a": "400", "a": "400",
	} {
		x := new(exchange)
		err := newParser("").parse(x, []byte(get(target)), false)
		got := fmt.Sprintf("%s %s", x.Path, x.Query)
		if bad, ok := errors.AsType[*badRequest](err); ok {
			got = fmt.Sprint(bad.status)
		}
		if got != want {
			t.Errorf("%s: got %q, %v; want %q", target, got, err, want)
		}
	}
}

func TestOtherProtocolsAreRefusedAtOnce(t *testing.T) {
	for _, input := range []string{"\x16", "\r\n\x16\x03\x01", "\x00\x03ann", "\x80\x2e", "GET /\x00", "SSH-2.0-OpenSSH\r\n"} {
		if err := newParser("").parse(new(exchange), []byte(input), false); err != errMalformed {
			t.Errorf("%q: got %v", input, err)
		}
	}
	s := serve(t, "unix")
	err := dial(t, s.address, &tls.Config{InsecureSkipVerify: true}).Conn.(*tls.Conn).Handshake()
	if header, ok := errors.AsType[tls.RecordHeaderError](err); !ok || string(header.RecordHeader[:]) != "HTTP/" {
		t.Errorf("a TLS client got %v", err)
	}
}

// A client could otherwise send the header that its proxy vouches for.
func TestATrailerIsNoHeader(t *testing.T) {
	x := new(exchange)
	must(t, newParser("/body").parse(x, []byte(get("/body", "Transfer-Encoding: chunked", "Echo: proxy")+"2\r\nhi\r\n0\r\nEcho: client\r\n\r\n"), false))
	if got := fmt.Sprintf("%s %s", x.Body, x.Headers("Echo")); got != "hi [proxy]" {
		t.Errorf("got %s", got)
	}
}

func TestChunkFramingIsBounded(t *testing.T) {
	input := get("/body", "Transfer-Encoding: chunked") + strings.Repeat("1;extension\r\nx\r\n", maxChunkedBytes/16+1)
	if err := newParser("/body").parse(new(exchange), []byte(input), false); err != errLongBody {
		t.Errorf("got %v", err)
	}
}

func TestAHeaderValueStaysOneLine(t *testing.T) {
	var r Reply
	if r.AddHeader("A", "b\r\nC: d"); string(r.header) != "A: b  C: d\r\n" {
		t.Errorf("got %q", r.header)
	}
}

// FuzzParse checks that a request is read alike however much of it has arrived.
func FuzzParse(f *testing.F) {
	f.Add(get("/a?b", "Echo: c", " folded") + get("/next"))
	f.Add(get("/body", "Content-Length: 2", "Expect: 100-continue") + "hi" + get("/next"))
	f.Add("\r\n" + get("http://h/body", "Transfer-Encoding: chunked") + "1;x\r\na\r\n0\r\nT: v\r\n\r\n")
	f.Add("GET /caf\xe9 HTTP/1.0\r\n\r\n")
	p := newParser("/body")
	f.Fuzz(func(t *testing.T, input string) {
		whole := new(exchange)
		if p.parse(whole, []byte(input), false) != nil {
			return
		}
		for n := max(whole.size-200, 1); n < whole.size; n++ {
			if err := p.parse(new(exchange), []byte(input[:n]), false); err != errIncomplete && !strings.Contains(strings.ReplaceAll(input, "\r\n", ""), "\n") {
				t.Fatalf("the first %d of %d bytes: %v", n, whole.size, err)
			}
		}
		if x := new(exchange); p.parse(x, []byte(input[:whole.size]), false) == nil && (x.size != whole.size || string(x.Body) != string(whole.Body)) {
			t.Fatalf("alone it has %d bytes and the body %q", x.size, x.Body)
		}
	})
}

func TestShortLinesAreRefusedBeforeMostAreParsed(t *testing.T) {
	p := newParser("")
	err := p.parse(new(exchange), []byte(get("/", strings.Repeat("a:\n", 20_000)+"b:")), false)
	if err != errTooManyLines || p.source.given > sourcePiece {
		t.Errorf("got %v after %d bytes", err, p.source.given)
	}
}

func TestATrickleIsParsedFewTimes(t *testing.T) {
	p, parses := progress{deadline: IOTimeout}, 0
	for now := time.Duration(0); now < IOTimeout; parses++ {
		now += max(p.addPiece(MaxHeaderBytes/2+parses, now), time.Microsecond)
	}
	if parses > 40 {
		t.Errorf("parsed %d times", parses)
	}
}
