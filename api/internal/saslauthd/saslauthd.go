// Package saslauthd reads and writes the protocol of Cyrus SASL's saslauthd.
//
// A connection carries one request and one reply. The request is four fields
// (login, password, service, realm), each a big-endian uint16 length and that
// many bytes; newer clients add a fifth, their peer's address. The reply is one
// such field. Sockets and verdicts are the caller's.
package saslauthd

import (
	"encoding/binary"
	"fmt"
	"io"
	"slices"
)

// maxField is the longest secret that tokend takes. Ids and scopes are shorter.
const maxField = 1024

// A Request asks whether Password is that of Login in Realm, for use with Service.
type Request struct {
	Login, Password, Service, Realm []byte
}

// ParseRequest reads the request that input begins with, and ignores a fifth
// field, which most clients never send. The fields alias input. Errors never
// quote it, and wrap io.ErrUnexpectedEOF if more of it would help.
func ParseRequest(input []byte) (Request, error) {
	var fields [4][]byte
	for i, name := range [...]string{"login", "password", "service", "realm"} {
		length := 0
		if len(input) >= 2 {
			length = int(binary.BigEndian.Uint16(input))
		}
		switch {
		case length > maxField:
			return Request{}, fmt.Errorf("reading the %s: longer than %d bytes", name, maxField)
		case len(input) < 2+length:
			return Request{}, fmt.Errorf("reading the %s: %w", name, io.ErrUnexpectedEOF)
		}
		fields[i], input = input[2:2+length], input[2+length:]
	}
	return Request{Login: fields[0], Password: fields[1], Service: fields[2], Realm: fields[3]}, nil
}

// ID returns the token id that the request names: the login, or login@realm
// where a realm was sent.
func (r Request) ID() []byte {
	if len(r.Realm) == 0 {
		return r.Login
	}
	return slices.Concat(r.Login, []byte("@"), r.Realm)
}

// AppendOK appends the reply that accepts a request.
func AppendOK(reply []byte) []byte { return appendField(reply, "OK") }

// AppendNo appends a refusal, which Cyrus SASL reports as a wrong password.
// The reason is one word.
func AppendNo(reply []byte, reason string) []byte { return appendField(reply, "NO "+reason) }

// AppendTryLater appends the empty reply, which Cyrus SASL reports as a temporary
// failure. Hanging up would do the same, but leaks a descriptor in the client.
func AppendTryLater(reply []byte) []byte { return appendField(reply, "") }

func appendField(reply []byte, text string) []byte {
	return append(binary.BigEndian.AppendUint16(reply, uint16(len(text))), text...)
}
