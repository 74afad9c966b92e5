package shadow

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tokend/tokend/shadow/internal/token"
)

const (
	maxIDLen    = 255
	maxScopeLen = 128
)

// CheckID says why id cannot name a token. The error does not quote it.
func CheckID(id string) error {
	switch {
	case id == "":
		return errors.New("an id cannot be empty")
	case len(id) > maxIDLen:
		return errors.New("an id cannot be longer than 255 bytes")
	case !utf8.ValidString(id):
		return errors.New("an id must be UTF-8")
	case strings.Contains(id, ":"):
		return errors.New("an id cannot hold a colon")
	case strings.ContainsFunc(id, unicode.IsControl):
		return errors.New("an id cannot hold a control character")
	case strings.TrimSpace(id) != id:
		return errors.New("an id cannot start or end with a space")
	}
	return nil
}

// CheckScope says why scope cannot be one. The error does not quote it.
func CheckScope(scope string) error {
	switch {
	case scope == "":
		return errors.New("a scope cannot be empty")
	case len(scope) > maxScopeLen:
		return errors.New("a scope cannot be longer than 128 characters")
	case scope == "-":
		return errors.New(`a scope cannot be "-", which stands for none`)
	case strings.ContainsFunc(scope, outsideScope):
		return errors.New("a scope can hold only A-Z a-z 0-9 . _ : -")
	}
	return nil
}

func outsideScope(r rune) bool {
	return !('a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || strings.ContainsRune("._:-", r))
}

var (
	wholeToken = regexp.MustCompile(token.Prefix + `\w{12}_\w{49}`)
	// tokenLike also matches a token that is mistyped or cut short, but longer than its KEY.
	tokenLike = regexp.MustCompile(token.Prefix + `\S{17,}`)
)

// ContainsToken reports whether a generated token stands anywhere in text.
func ContainsToken(text string) bool {
	return strings.Contains(text, token.Prefix) && wholeToken.MatchString(text)
}

// Redact makes an id or a list of scopes safe to log, by cutting short whatever
// looks like a generated token.
func Redact(text string) string {
	if !strings.Contains(text, token.Prefix) {
		return text
	}
	return tokenLike.ReplaceAllLiteralString(text, token.Prefix+"…")
}

// Quote makes a name that someone typed fit for an error: quoted, with
// unprintable characters escaped, and cut short where it may be a pasted token.
func Quote(name string) string { return strconv.Quote(shorten(name)) }

func shorten(name string) string {
	if before, after, found := strings.Cut(name, token.Prefix); found && len(after) > 16 {
		name = before + token.Prefix + "…"
	}
	if len(name) > maxIDLen {
		name = name[:maxIDLen] + "…"
	}
	return name
}

// NoSuchID returns the [ErrNoSuchID] for id. It shows only the start of an id that
// is long enough to be a pasted foreign token.
func NoSuchID(id string) error {
	if len(id) >= token.MinForeignLen && !strings.HasPrefix(id, token.Prefix) {
		id = fmt.Sprintf("%.6s…", id)
	}
	return fmt.Errorf("%w: %s", ErrNoSuchID, Quote(id))
}
