// Package authheader reads the headers in which a client presents a token.
package authheader

import (
	"bytes"
	"crypto/subtle"
	"encoding/base64"
	"net/textproto"
	"net/url"
	"strings"
)

// shortestToken is the least length of a generated or foreign token.
const shortestToken = 20

// A Value is what a header says, before the store is consulted. Its fields
// are those of a verifycache.Request, and may share memory with the header. The
// zero Value stands for a malformed header, and matches no token.
type Value struct {
	ID, Secret []byte
	Whole      []byte // what ID and Secret were split from, if it could be a foreign token
	Basic      bool   // ID may be a placeholder, or the token itself
}

// IsZero reports whether v holds nothing that could be a secret.
func (v Value) IsZero() bool { return len(v.Secret) == 0 && len(v.Whole) == 0 && !v.Basic }

// ParseAuthorization reads the value of an Authorization header:
//
//	Bearer TOKEN, or Bearer ID:SECRET
//	Basic base64(NAME:PASSWORD)
//	PBSAPIToken=ID:SECRET, or with a space for "="; SECRET is percent-encoded
//	WORD TOKEN, for any other scheme
//	TOKEN
//
// Scheme names match in any letter case. The id ends at the first colon and may
// be empty. Only a value that has to be decoded costs an allocation.
func ParseAuthorization(value []byte) Value {
	value = trim(value)
	if v, known := parseKnownScheme(value); known {
		return v
	}
	return Value{Secret: withoutScheme(value)}
}

// ParseAPIKey reads the value of an X-Api-Key header, TOKEN or ID:SECRET.
func ParseAPIKey(value []byte) Value {
	value = trim(value)
	id, secret, split := bytes.Cut(value, []byte(":"))
	if !split {
		return Value{Secret: value}
	}
	return Value{ID: id, Secret: secret, Whole: value}
}

// ParseAnyForm reads a header that may have the form of Authorization or of X-Api-Key.
func ParseAnyForm(value []byte) Value {
	value = trim(value)
	if v, known := parseKnownScheme(value); known {
		return v
	}
	// In "a b:c", "a" may be a scheme or the start of an id. Both are tried.
	v := ParseAPIKey(value)
	if token := withoutScheme(value); v.Whole == nil {
		v.Secret = token
	} else {
		v.Whole = token
	}
	return v
}

func parseKnownScheme(value []byte) (v Value, known bool) {
	if rest, ok := cutScheme(value, "Bearer", ' '); ok {
		return ParseAPIKey(rest), true
	}
	if rest, ok := cutScheme(value, "Basic", ' '); ok {
		return parseBasic(rest), true
	}
	for _, separator := range []byte{'=', ' '} {
		if rest, ok := cutScheme(value, "PBSAPIToken", separator); ok {
			return parseProxmox(rest), true
		}
	}
	return Value{}, false
}

// cutScheme returns what follows a scheme's name and its separator. It compares
// as many bytes as the name has, so EqualFold cannot take U+017F for "s".
func cutScheme(value []byte, name string, separator byte) (rest []byte, ok bool) {
	if len(value) < len(name) || !bytes.EqualFold(value[:len(name)], []byte(name)) {
		return nil, false
	}
	if rest = value[len(name):]; len(rest) == 0 {
		return nil, true
	}
	return trim(rest[1:]), rest[0] == separator
}

// withoutScheme drops the first of several words, if it can be a scheme's name.
func withoutScheme(value []byte) []byte {
	if word, rest, found := bytes.Cut(value, []byte(" ")); found && IsName(string(word)) {
		return trim(rest)
	}
	return value
}

func parseBasic(encoded []byte) Value {
	pair, err := base64.StdEncoding.AppendDecode(nil, encoded)
	name, password, split := bytes.Cut(pair, []byte(":"))
	if err != nil || !split || len(pair) == len(":") {
		return Value{}
	}
	return Value{ID: name, Secret: password, Basic: true}
}

// parseProxmox leaves the id undecoded, as Proxmox Backup Server does.
func parseProxmox(pair []byte) Value {
	id, secret, _ := bytes.Cut(pair, []byte(":"))
	if bytes.IndexByte(secret, '%') >= 0 {
		decoded, _ := url.PathUnescape(string(secret)) // empty after an error
		secret = []byte(decoded)
	}
	if len(secret) == 0 {
		return Value{}
	}
	return Value{ID: id, Secret: secret}
}

// Same returns the one credential of a request whose Authorization and X-Api-Key
// say the same, though perhaps only one of them names the id. It keeps that id.
func Same(authorization, apiKey Value) (v Value, same bool) {
	a, key := authorization, apiKey
	switch {
	case a.IsZero() || key.IsZero():
		return Value{}, false
	case key.Whole == nil && a.Basic && equal(a.ID, key.Secret): // the token is the name
		return key, true
	case key.Whole != nil && equal(a.Secret, key.Whole): // the secret holds a colon
		a.Whole = nil
		return a, true
	case !equal(a.Secret, key.Secret):
		return Value{}, false
	case equal(a.ID, key.ID) && (a.Whole == nil || key.Whole != nil):
		return a, true
	case len(a.Secret) == 0:
		return Value{}, false
	}
	// The ids differ, so neither header as a whole is what the other says.
	a.Whole, key.Whole = nil, nil
	switch {
	case len(key.ID) == 0:
		// The password is the credential, so a name that could be another token is an id.
		a.Basic = a.Basic && len(a.ID) < shortestToken
		return a, true
	case len(a.ID) == 0:
		return key, true
	}
	return Value{}, false
}

func equal(a, b []byte) bool { return subtle.ConstantTimeCompare(a, b) == 1 }

// trim drops the white space that HTTP does not count as part of a value, so
// that the result does not depend on which HTTP library read the header.
func trim(value []byte) []byte { return textproto.TrimBytes(value) }

// IsName reports whether word can name a header or a scheme (RFC 9110, 5.6.2).
func IsName(word string) bool {
	return word != "" && !strings.ContainsFunc(word, func(r rune) bool {
		return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
	})
}
