package wire

import (
	"bytes"
	"crypto/subtle"
	"encoding/base64"
	"net/url"
	"unicode/utf8"
)

// shortestToken is the least length of a generated or foreign token.
const shortestToken = 20

// A Credential is what a header says, before the store is consulted. Its fields
// are those of a verifycache.Request, and may share memory with the header. The
// zero Credential stands for a malformed header, and matches no token.
type Credential struct {
	ID, Secret []byte
	Whole      []byte // what ID and Secret were split from, if it could be a foreign token
	Basic      bool   // ID may be a placeholder, or the token itself
}

// IsZero reports whether c holds nothing that could be a secret.
func (c Credential) IsZero() bool { return len(c.Secret) == 0 && len(c.Whole) == 0 && !c.Basic }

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
func ParseAuthorization(value []byte) Credential {
	value = trim(value)
	if c, known := parseKnownScheme(value); known {
		return c
	}
	return Credential{Secret: withoutScheme(value)}
}

// ParseAPIKey reads the value of an X-Api-Key header, TOKEN or ID:SECRET.
func ParseAPIKey(value []byte) Credential {
	value = trim(value)
	id, secret, split := bytes.Cut(value, []byte(":"))
	if !split {
		return Credential{Secret: value}
	}
	return Credential{ID: id, Secret: secret, Whole: value}
}

// ParseAnyForm reads a header that may have the form of Authorization or of X-Api-Key.
func ParseAnyForm(value []byte) Credential {
	value = trim(value)
	if c, known := parseKnownScheme(value); known {
		return c
	}
	// In "a b:c", "a" may be a scheme or the start of an id. Both are tried.
	c := ParseAPIKey(value)
	if token := withoutScheme(value); c.Whole == nil {
		c.Secret = token
	} else {
		c.Whole = token
	}
	return c
}

func parseKnownScheme(value []byte) (c Credential, known bool) {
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
	return Credential{}, false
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
	if word, rest, found := bytes.Cut(value, []byte(" ")); found && IsHTTPToken(string(word)) {
		return trim(rest)
	}
	return value
}

func parseBasic(encoded []byte) Credential {
	pair, err := base64.StdEncoding.AppendDecode(nil, encoded)
	name, password, split := bytes.Cut(pair, []byte(":"))
	if err != nil || !split || len(pair) == len(":") {
		return Credential{}
	}
	// The Go client's Verify sends a secret as Basic if it is not UTF-8, and its
	// first release does not check the id that comes back. So that name is exact.
	return Credential{ID: name, Secret: password, Basic: utf8.Valid(password)}
}

// parseProxmox leaves the id undecoded, as Proxmox Backup Server does.
func parseProxmox(pair []byte) Credential {
	id, secret, _ := bytes.Cut(pair, []byte(":"))
	if bytes.IndexByte(secret, '%') >= 0 {
		decoded, _ := url.PathUnescape(string(secret)) // empty after an error
		secret = []byte(decoded)
	}
	if len(secret) == 0 {
		return Credential{}
	}
	return Credential{ID: id, Secret: secret}
}

// Same returns the one credential of a request whose Authorization and X-Api-Key
// say the same, though perhaps only one of them names the id. It keeps that id.
func Same(authorization, apiKey Credential) (c Credential, same bool) {
	a, key := authorization, apiKey
	switch {
	case a.IsZero() || key.IsZero():
		return Credential{}, false
	case key.Whole == nil && a.Basic && equal(a.ID, key.Secret): // the token is the name
		return key, true
	case key.Whole != nil && equal(a.Secret, key.Whole): // the secret holds a colon
		a.Whole = nil
		return a, true
	case !equal(a.Secret, key.Secret):
		return Credential{}, false
	case equal(a.ID, key.ID) && (a.Whole == nil || key.Whole != nil):
		return a, true
	case len(a.Secret) == 0:
		return Credential{}, false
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
	return Credential{}, false
}

func equal(a, b []byte) bool { return subtle.ConstantTimeCompare(a, b) == 1 }

// trim drops the white space that HTTP does not count as part of a value, so
// that the result does not depend on which HTTP library read the header.
func trim(value []byte) []byte { return bytes.Trim(value, " \t") }
