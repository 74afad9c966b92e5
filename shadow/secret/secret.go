// Package secret knows what a secret looks like: the shape of a token, the limits
// on length, and how much of a text that might be a secret may be shown. It
// imports only the standard library.
package secret

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// The limits on length, in bytes.
const (
	MinTokenLen = 20   // of a foreign token; a generated one is longer
	MaxIDLen    = 255  // of an id
	MaxLen      = 1024 // of any secret
)

// Check says why text cannot be stored as a secret.
func Check(text []byte) error {
	switch {
	case len(text) == 0:
		return errors.New("the secret is empty")
	case len(text) > MaxLen:
		return fmt.Errorf("the secret is longer than %d bytes", MaxLen)
	case bytes.IndexByte(text, 0) >= 0:
		return errors.New("the secret holds a NUL byte")
	}
	if _, ok := Key(text); !ok && Shaped(text) {
		return errors.New("the secret looks like a generated token, but its checksum is wrong")
	}
	return nil
}

// ForeignShaped reports whether text could be a foreign token, which is an API key
// that another system issued: long enough, and printable ASCII without spaces.
func ForeignShaped(text []byte) bool {
	if len(text) < MinTokenLen || len(text) > MaxLen {
		return false
	}
	for _, c := range text {
		if c <= ' ' || c > '~' {
			return false
		}
	}
	return true
}

var (
	wholeToken = regexp.MustCompile(Prefix + `\w{12}_\w{49}`)
	// tokenLike also matches a token that is mistyped or cut short, but longer than its KEY.
	tokenLike = regexp.MustCompile(Prefix + `\S{17,}`)
	nameLike  = regexp.MustCompile(`^[A-Za-z_ .\[\]-]+$`)
)

// ContainsToken reports whether a whole generated token stands anywhere in text.
func ContainsToken(text string) bool {
	return strings.Contains(text, Prefix) && wholeToken.MatchString(text)
}

// Redact makes text safe for a log or a message, by cutting short whatever looks
// like a generated token.
func Redact(text string) string {
	if !strings.Contains(text, Prefix) {
		return text
	}
	return tokenLike.ReplaceAllLiteralString(text, Prefix+"…")
}

// RedactStored is [Redact] for a stored value that programs read, such as an id in
// a list. It changes only a text that holds a whole token.
func RedactStored(text string) string {
	if ContainsToken(text) {
		return Redact(text)
	}
	return text
}

// Shorten is [Redact] for an id or another name, which it also cuts to the longest id.
func Shorten(name string) string {
	if before, after, found := strings.Cut(name, Prefix); found && len(after) > 16 {
		name = before + Prefix + "…"
	}
	if len(name) > MaxIDLen {
		name = name[:MaxIDLen] + "…"
	}
	return name
}

// Quote makes an id or another name fit for an error: shortened, quoted, and with
// unprintable characters escaped.
func Quote(name string) string { return strconv.Quote(Shorten(name)) }

// QuoteUnknown is [Quote] for an id or an argument that names nothing. One that is
// long enough to be a foreign token may have been pasted there, so only its start is shown.
func QuoteUnknown(word string) string {
	if len(word) >= MinTokenLen && !strings.HasPrefix(word, Prefix) {
		word = fmt.Sprintf("%.6s…", word)
	}
	return Quote(word)
}

// Mention is for the name of a field, column or parameter that is not known. It
// returns a space and the name in quotes, or nothing if that is as long as a
// token, or has the digits or punctuation of a password.
func Mention(name string) string {
	if len(name) >= MinTokenLen || !nameLike.MatchString(name) {
		return ""
	}
	return ` "` + name + `"`
}
