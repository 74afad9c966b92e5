package verifycache

import (
	"fmt"
	"slices"
	"unicode/utf16"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

// chosenMeta returns a JSON object with those of keys that the owner's meta has,
// or else the token's. It is one line of ASCII, so that it fits in a header.
// Without keys it is empty. owner may be nil.
func chosenMeta(token, owner *shadow.Entry, keys []string) string {
	if len(keys) == 0 {
		return ""
	}
	object := jsontext.Value("{")
	for i, key := range keys {
		var value string
		if owner != nil {
			value = owner.Meta(key)
		}
		if value == "" {
			value = token.Meta(key)
		}
		if value == "" || slices.Contains(keys[:i], key) {
			continue
		}
		if len(object) > 1 {
			object = append(object, ',')
		}
		object, _ = jsontext.AppendQuote(object, key) // it is UTF-8, since it was found
		object = append(append(object, ':'), value...)
	}
	object = append(object, '}')
	_ = object.Compact() // the store has parsed each value

	// Only a string can hold other characters, and there an escape means the same.
	text := make([]byte, 0, len(object))
	for _, r := range secret.RedactStored(string(object)) {
		if r <= '~' {
			text = append(text, byte(r))
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			text = fmt.Appendf(text, `\u%04x`, unit)
		}
	}
	return string(text)
}
