// Package saslauthd reads and writes the protocol of Cyrus SASL's saslauthd.
//
// A connection carries one request and one reply. The request is four fields
// (login, password, service, realm), each a big-endian uint16 length and that
// many bytes; newer clients add a fifth, their peer's address. The reply is one
// such field. Deadlines and verdicts are the caller's.
package saslauthd

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
)

const (
	// maxField is the longest secret that tokend takes. Ids and scopes are shorter.
	maxField = 1024
	// maxRequest is five full fields.
	maxRequest = 5 * (2 + maxField)
)

// readers are reused because each request has a connection of its own.
var readers = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, maxRequest) }}

// A Request asks whether Password is that of Login in Realm, for use with Service.
type Request struct {
	Login, Password, Service, Realm []byte
}

// ReadRequest reads a connection's request. Its errors never quote the input,
// and wrap io.EOF only if there was none.
//
// It does not wait for a fifth field, which most clients never send. It does
// read ahead, so one that arrived with the rest is consumed: closing a socket
// with bytes unread would show the client a reset in place of a clean end.
func ReadRequest(r io.Reader) (Request, error) {
	ahead := readers.Get().(*bufio.Reader)
	ahead.Reset(r)
	defer readers.Put(ahead)
	defer ahead.Reset(nil)
	if _, err := ahead.Peek(1); err != nil {
		return Request{}, fmt.Errorf("no request: %w", err)
	}
	var fields [4][]byte
	for i, name := range [...]string{"login", "password", "service", "realm"} {
		var err error
		if fields[i], err = readField(ahead); errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		}
		if err != nil {
			return Request{}, fmt.Errorf("reading the %s: %w", name, err)
		}
	}
	return Request{Login: fields[0], Password: fields[1], Service: fields[2], Realm: fields[3]}, nil
}

func readField(r io.Reader) ([]byte, error) {
	var length uint16
	if err := binary.Read(r, binary.BigEndian, &length); err != nil {
		return nil, err
	}
	if length > maxField {
		return nil, fmt.Errorf("longer than %d bytes", maxField)
	}
	field := make([]byte, length)
	_, err := io.ReadFull(r, field)
	return field, err
}

// ID returns the token id that the request names: the login, or login@realm
// where a realm was sent.
func (r Request) ID() []byte {
	if len(r.Realm) == 0 {
		return r.Login
	}
	return slices.Concat(r.Login, []byte("@"), r.Realm)
}

// WriteReply writes "OK" for an empty reason, and otherwise "NO", a space and
// the reason, which is one word.
func WriteReply(w io.Writer, reason string) error {
	text := "OK"
	if reason != "" {
		text = "NO " + reason
	}
	_, err := w.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(text))), text...))
	return err
}
