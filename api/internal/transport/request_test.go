package transport

import (
	"bufio"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"
)

func TestTargets(t *testing.T) {
	for target, want := range map[string]string{
		"/a?b": "/a b", "http://host/a?b=http://c/": "/a b=http://c/", "HTTPS://[::1]:1/a/../b": "/a/../b ", "http://host?/a": " /a",
		"http://host/a?b#c": "/a b#c", "http://host#/a": "#/a ", "//host/a": "//host/a ", "ftp://host/a": "ftp://host/a ",
		"http:///a": "http:///a ", "*": "* ", "": "400", "/a b": "400", "/a\tb": "400",
	} {
		x := new(exchange)
		err := x.parse([]byte(get(target)), readsBody)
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
		if err := new(exchange).parse([]byte(input), readsBody); err != errMalformed {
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
	input := get("/body", "Transfer-Encoding: chunked", "Echo: proxy") + "2\r\nhi\r\n0\r\nEcho: client\r\n\r\n"
	must(t, x.parse([]byte(input), readsBody))
	if value, lines := x.Header("Echo"); string(x.Body) != "hi" || string(value) != "proxy" || lines != 1 {
		t.Errorf("got the body %q, and %d lines that end in %q", x.Body, lines, value)
	}
}

func TestChunkFramingIsBounded(t *testing.T) {
	input := get("/body", "Transfer-Encoding: chunked") + strings.Repeat("1\r\nx\r\n", maxChunkedBytes/6+1)
	if err := new(exchange).parse([]byte(input), readsBody); err != errLongBody {
		t.Errorf("got %v", err)
	}
}

func TestAHeaderValueStaysOneLine(t *testing.T) {
	var r Reply
	if r.AddHeader("A", "b\r\nC: d"); string(r.header) != "A: b  C: d\r\n" {
		t.Errorf("got %q", r.header)
	}
}

// FuzzParse checks that a request is read alike however much of it has arrived, and
// that net/http, where it takes the request too, finds the same headers, body and end.
func FuzzParse(f *testing.F) {
	f.Add(get("/a?b", "Echo: c", "echo:\td ") + get("/next"))
	f.Add(get("/a", "Echo: c", " folded"))
	f.Add(get("/body", "Content-Length: 2", "Expect: 100-continue") + "hi" + get("/next"))
	f.Add("\r\n" + get("http://h/body", "Transfer-Encoding: chunked") + "1;x\r\na\r\n0\r\nT: v\r\n\r\n" + get("/next"))
	f.Add("GET /caf\xe9 HTTP/1.0\r\nConnection: a, Keep-Alive\r\n\r\n")
	f.Fuzz(func(t *testing.T, input string) {
		x := new(exchange)
		if x.parse([]byte(input), readsBody) != nil {
			return
		}
		for n := max(x.size-200, 0); n < x.size; n++ {
			if err := new(exchange).parse([]byte(input[:n]), readsBody); err != errIncomplete {
				t.Fatalf("the first %d of %d bytes: %v", n, x.size, err)
			}
		}
		rest := bufio.NewReader(strings.NewReader(strings.TrimLeft(input, "\r\n")))
		r, err := http.ReadRequest(rest)
		if err != nil {
			return
		}
		values := r.Header.Values("Echo")
		if last, lines := x.Header("Echo"); lines != len(values) || lines > 0 && string(last) != values[lines-1] {
			t.Fatalf("got %d lines that end in %q, and from net/http %q", lines, last, values)
		}
		body, err := io.ReadAll(r.Body)
		if x.unread || err != nil {
			return
		}
		if after, _ := io.ReadAll(rest); string(body) != string(x.Body) || string(after) != input[x.size:] || r.Close != x.closing {
			t.Fatalf("got %q, then %q, closing %t; net/http has %q, %q, %t", x.Body, input[x.size:], x.closing, body, after, r.Close)
		}
	})
}

func TestATrickleIsParsedFewTimes(t *testing.T) {
	p, parses := progress{deadline: IOTimeout}, 0
	for now := time.Duration(0); now < IOTimeout; parses++ {
		now += max(p.addPiece(maxHeaderBytes/2+parses, now), time.Microsecond)
	}
	if parses > 40 {
		t.Errorf("parsed %d times", parses)
	}
}
