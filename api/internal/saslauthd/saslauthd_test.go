package saslauthd

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"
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

// thenStall gives input, and fails the test where a socket would block.
func thenStall(t *testing.T, input []byte) io.Reader {
	return io.MultiReader(bytes.NewReader(input), stall{t})
}

type stall struct{ t *testing.T }

func (s stall) Read([]byte) (int, error) {
	s.t.Error("waited for more input")
	return 0, io.EOF
}

func TestReadRequest(t *testing.T) {
	const sent = "\x00\x03ann\x00\x04caf\xe9\x00\x04smtp\x00\x0bexample.org"
	r, err := ReadRequest(iotest.OneByteReader(thenStall(t, []byte(sent))))
	if err != nil || string(r.Login) != "ann" || string(r.Password) != "caf\xe9" || string(r.Service) != "smtp" || string(r.Realm) != "example.org" {
		t.Fatalf("got %q, %v", r, err)
	}
	if id := string(r.ID()); id != "ann@example.org" {
		t.Errorf("the id is %q", id)
	}
}

func TestWithoutRealm(t *testing.T) {
	r, err := ReadRequest(thenStall(t, encode("ann", "secret", "imap", "")))
	if err != nil || string(r.ID()) != "ann" {
		t.Errorf("got %q, %v", r.ID(), err)
	}
}

func TestFifthFieldIsConsumed(t *testing.T) {
	full := strings.Repeat("x", maxField)
	socket := bytes.NewReader(encode(full, full, full, full, "192.0.2.1;25"))
	if _, err := ReadRequest(socket); err != nil || socket.Len() != 0 {
		t.Errorf("%d bytes unread, error %v", socket.Len(), err)
	}
}

func TestTruncated(t *testing.T) {
	whole := encode("ann", "hunter2", "smtp", "example.org")
	for n := range len(whole) {
		want := io.ErrUnexpectedEOF
		if n == 0 {
			want = io.EOF
		}
		_, err := ReadRequest(bytes.NewReader(whole[:n]))
		if !errors.Is(err, want) || strings.Contains(err.Error(), "hunter") {
			t.Errorf("%d bytes: got %v, want %v", n, err, want)
		}
	}
}

func TestOversizedFieldIsRefusedByItsLength(t *testing.T) {
	var before []string
	for _, name := range []string{"login", "password", "service", "realm"} {
		_, err := ReadRequest(thenStall(t, append(encode(before...), 0x04, 0x01)))
		if want := "reading the " + name + ": longer than 1024 bytes"; err == nil || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
		before = append(before, "x")
	}
}

func TestWriteReply(t *testing.T) {
	for reason, want := range map[string]string{"": "\x00\x02OK", "scope": "\x00\x08NO scope"} {
		var got strings.Builder
		if err := WriteReply(&got, reason); err != nil || got.String() != want {
			t.Errorf("got %q, %v; want %q", &got, err, want)
		}
	}
}

func FuzzReadRequest(f *testing.F) {
	f.Add(encode("ann", "secret", "smtp", ""))
	f.Add(encode("ann", "secret", "smtp", "example.org", "192.0.2.1;25"))
	f.Add(encode("", "", "", ""))
	f.Add([]byte("\xff\xffann"))
	f.Fuzz(func(t *testing.T, input []byte) {
		r, err := ReadRequest(bytes.NewReader(input))
		slow, slowErr := ReadRequest(iotest.OneByteReader(bytes.NewReader(input)))
		if (err == nil) != (slowErr == nil) || !bytes.Equal(r.encode(), slow.encode()) {
			t.Fatalf("read at once: %q, %v; byte by byte: %q, %v", r, err, slow, slowErr)
		}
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
