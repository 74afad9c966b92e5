package saslauthd

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"
)

func encode(fields ...string) []byte {
	var b []byte
	for _, field := range fields {
		b = append(append(b, byte(len(field)>>8), byte(len(field))), field...)
	}
	return b
}

func (r Request) encode() []byte {
	return encode(string(r.Login), string(r.Password), string(r.Service), string(r.Realm))
}

func TestParseRequest(t *testing.T) {
	const sent = "\x00\x03ann\x00\x04caf\xe9\x00\x04smtp\x00\x0bexample.org"
	r, err := ParseRequest([]byte(sent))
	if err != nil || string(r.Login) != "ann" || string(r.Password) != "caf\xe9" || string(r.Service) != "smtp" || string(r.Realm) != "example.org" {
		t.Fatalf("got %q, %v", r, err)
	}
	if id := string(r.ID()); id != "ann@example.org" {
		t.Errorf("the id is %q", id)
	}
}

func TestWithoutRealm(t *testing.T) {
	r, err := ParseRequest(encode("ann", "secret", "imap", ""))
	if err != nil || string(r.ID()) != "ann" {
		t.Errorf("got %q, %v", r.ID(), err)
	}
}

func TestFifthFieldIsIgnored(t *testing.T) {
	full := strings.Repeat("x", maxField)
	if r, err := ParseRequest(encode(full, full, full, full, "192.0.2.1;25")); err != nil || string(r.Realm) != full {
		t.Errorf("got %q, %v", r.Realm, err)
	}
}

func TestTruncated(t *testing.T) {
	whole := encode("ann", "hunter2", "smtp", "example.org")
	for n := range len(whole) {
		if _, err := ParseRequest(whole[:n]); !errors.Is(err, io.ErrUnexpectedEOF) || strings.Contains(err.Error(), "hunter") {
			t.Errorf("%d bytes: got %v", n, err)
		}
	}
}

func TestOversizedFieldIsRefusedByItsLength(t *testing.T) {
	var before []string
	for _, name := range []string{"login", "password", "service", "realm"} {
		_, err := ParseRequest(append(encode(before...), 0x04, 0x01))
		if want := "reading the " + name + ": longer than 1024 bytes"; err == nil || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
		before = append(before, "x")
	}
}

func TestReplies(t *testing.T) {
	for want, got := range map[string][]byte{"\x00\x02OK": AppendOK(nil), "\x00\x08NO scope": AppendNo(nil, "scope"), "\x00\x00": AppendTryLater(nil)} {
		if string(got) != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func FuzzParseRequest(f *testing.F) {
	f.Add(encode("ann", "secret", "smtp", ""))
	f.Add(encode("ann", "secret", "smtp", "example.org", "192.0.2.1;25"))
	f.Add(encode("", "", "", ""))
	f.Add([]byte("\xff\xffann"))
	f.Fuzz(func(t *testing.T, input []byte) {
		r, err := ParseRequest(input)
		if err != nil {
			return
		}
		if !bytes.HasPrefix(input, r.encode()) {
			t.Fatalf("%q is not what was sent", r)
		}
		if max(len(r.Login), len(r.Password), len(r.Service), len(r.Realm)) > maxField {
			t.Fatal("an oversized field was accepted")
		}
	})
}
