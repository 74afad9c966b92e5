// Package display makes users' text safe to print on a terminal, to log, or to paste into a shell.
package display

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/tokend/tokend/shadow/secret"
)

// Printable makes text safe for a message: it holds no token, and is escaped.
func Printable(text string) string { return Escape(secret.Redact(text)) }

// Escape spells out whatever could move a terminal's cursor, start a line or
// reorder text.
func Escape(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if char := text[:size]; strconv.IsGraphic(r) && utf8.ValidString(char) {
			out.WriteString(char)
		} else {
			out.WriteString(strings.Trim(strconv.Quote(char), `"`))
		}
		text = text[size:]
	}
	return out.String()
}

// EscapeJSON does the same for the characters that JSON lets stand in a string.
func EscapeJSON(text string) string {
	var out strings.Builder
	for _, r := range text {
		if r == '\n' || strconv.IsGraphic(r) {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&out, `\u%04x`, unit)
		}
	}
	return out.String()
}

var plainWord = regexp.MustCompile(`^[A-Za-z0-9_@%+,./-]+$`)

// Command returns a command about one id that is safe to paste into a shell.
func Command(verb, id string) string {
	if strings.HasPrefix(id, "-") {
		verb += " --"
	}
	if !plainWord.MatchString(id) {
		id = "'" + strings.ReplaceAll(id, "'", `'\''`) + "'"
	}
	return "tokend " + verb + " " + id
}
