package wire

import (
	"bytes"
	"encoding/base64"
	"net/url"
)

// ParseAuthorization reads the value of an Authorization header:
//
//	Bearer TOKEN
//	Bearer ID:SECRET
//	Basic base64(ID:SECRET)
//	PBSAPIToken=ID:SECRET, or with a space for "="; SECRET is percent-encoded
//
// Scheme names match in any letter case. The id ends at the first colon and may
// be empty; the secret never is. The results alias value unless they had to be
// decoded, and a Bearer value costs no allocation.
func ParseAuthorization(value []byte) (id, secret []byte, ok bool) {
	value = trim(value)
	end := bytes.IndexAny(value, " =")
	if end < 0 {
		return nil, nil, false
	}
	scheme, spaced, rest := value[:end], value[end] == ' ', trim(value[end+1:])
	switch {
	case spaced && isScheme(scheme, "Bearer"):
		return ParseAPIKey(rest)
	case spaced && isScheme(scheme, "Basic"):
		return parseBasic(rest)
	case isScheme(scheme, "PBSAPIToken"):
		return parseProxmox(rest)
	}
	return nil, nil, false
}

// ParseAPIKey reads the value of an X-Api-Key header, TOKEN or ID:SECRET. The
// results alias value.
func ParseAPIKey(value []byte) (id, secret []byte, ok bool) {
	value = trim(value)
	if len(value) > 0 && bytes.IndexByte(value, ':') < 0 {
		return nil, value, true
	}
	return splitPair(value)
}

func parseBasic(encoded []byte) (id, secret []byte, ok bool) {
	pair, err := base64.StdEncoding.AppendDecode(nil, encoded)
	if err != nil {
		return nil, nil, false
	}
	return splitPair(pair)
}

// parseProxmox leaves the id undecoded, as Proxmox Backup Server does.
func parseProxmox(pair []byte) (id, secret []byte, ok bool) {
	id, secret, ok = splitPair(pair)
	if bytes.IndexByte(secret, '%') < 0 {
		return id, secret, ok
	}
	decoded, err := url.PathUnescape(string(secret))
	if err != nil {
		return nil, nil, false
	}
	return id, []byte(decoded), true
}

func splitPair(pair []byte) (id, secret []byte, ok bool) {
	id, secret, _ = bytes.Cut(pair, []byte(":"))
	if len(secret) == 0 {
		return nil, nil, false
	}
	return id, secret, true
}

// isScheme compares lengths first because EqualFold alone takes U+017F for "s"
// and U+212A for "k".
func isScheme(got []byte, name string) bool {
	return len(got) == len(name) && bytes.EqualFold(got, []byte(name))
}

// trim drops the white space that HTTP does not count as part of a value, so
// that the result does not depend on which HTTP library read the header.
func trim(value []byte) []byte { return bytes.Trim(value, " \t") }
