package shadow

import (
	"slices"
	"strings"
	"testing"

	"github.com/go-json-experiment/json/jsontext"
)

// FuzzChildren holds children against the JSON library's own idea of an object's or array's parts.
func FuzzChildren(f *testing.F) {
	for _, text := range []string{`{}`, `[ ]`, `[1, "a,\"b\\", {"c": [2, "]"]}, null]`, "{ \"\\\\\" :\t\"\\\\\\\"\" , \"\":[[]] }", "[\"\u00a0\"]"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		text = strings.Trim(text, " \t\r\n")
		if !jsontext.Value(text).IsValid(lenient...) || text[0] != '{' && text[0] != '[' {
			return
		}
		var want []string
		dec := jsontext.NewDecoder(strings.NewReader(text), lenient...)
		_, err := dec.ReadToken()
		for err == nil && dec.PeekKind() != '}' && dec.PeekKind() != ']' {
			var part jsontext.Value
			part, err = dec.ReadValue()
			want = append(want, string(part))
		}
		if got := slices.Collect(children(text)); err != nil || !slices.Equal(got, want) {
			t.Errorf("got %q, want %q, %v", got, want, err)
		}
	})
}
