package shadow

// The functions here decode JSON that is known to be well-formed, with the
// strictness that an entry needs: no null, no field twice, no other letter
// case. They carry on past a fault and return the first. Decoded strings share
// memory with the text.

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/shadow/secret"
)

var (
	errUnknownField = errors.New("unknown field")
	errNotUTF8      = errors.New("it is not UTF-8; save the file as UTF-8")

	// lenient lets the syntax pass over faults that lock one entry, not the file.
	lenient = []jsontext.Options{jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)}
)

// children yields the text of an array's items, or of an object's names and
// values in alternation. The syntax has been checked, so it only has to find
// the commas and colons that are outside strings and nested values.
func children(text string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for i, start, depth := 1, 1, 0; i < len(text); i++ {
			switch c := text[i]; {
			case c == '"':
				i = closingQuote(text, i)
			case c == '{' || c == '[':
				depth++
			case depth > 0 && (c == '}' || c == ']'):
				depth--
			case depth == 0 && (c == ',' || c == ':' || c == '}' || c == ']'):
				if part := strings.TrimSpace(text[start:i]); part == "" || !yield(part) {
					return
				}
				start = i + 1
			}
		}
	}
}

// closingQuote returns the index of the quote that ends the string which starts at text[open].
func closingQuote(text string, open int) int {
	for i := open; ; {
		i += 1 + strings.IndexByte(text[i+1:], '"')
		escaped := false
		for j := i - 1; text[j] == '\\'; j-- {
			escaped = !escaped
		}
		if !escaped {
			return i
		}
	}
}

func decodeObject(text string, decodeField func(field, value string) error) (fault error) {
	if err := expect(text, '{', "an object"); err != nil {
		return err
	}
	const mostFields = 16 // more than any object may have
	name, seen := "", make([]string, 0, mostFields)
	for part := range children(text) {
		if name == "" {
			name = part
			continue
		}
		var field string
		err := decodeString(name, &field)
		err, name = cmp.Or(err, decodeField(field, part)), ""
		if slices.Contains(seen, field) {
			err = errors.New("given twice")
		} else if len(seen) < mostFields {
			seen = append(seen, field)
		}
		switch {
		case err == nil || fault != nil:
		case secret.Mention(field) != "":
			fault = fmt.Errorf("%q: %w", field, err)
		default:
			fault = errUnknownField
		}
	}
	return fault
}

func decodeArray[T string | Credential | netip.Prefix](
	text string, items *[]T, decodeItem func(string, *T) error,
) (fault error) {
	if err := expect(text, '[', "an array"); err != nil {
		return err
	}
	parts := slices.AppendSeq(make([]string, 0, 8), children(text))
	*items = make([]T, len(parts))
	for i, part := range parts {
		fault = cmp.Or(fault, decodeItem(part, &(*items)[i]))
	}
	return fault
}

func decodeString(text string, s *string) error {
	if err := expect(text, '"', "a string"); err != nil {
		return err
	}
	if !strings.Contains(text, `\`) {
		*s = text[1 : len(text)-1]
		return nil
	}
	unquoted, err := jsontext.AppendUnquote(nil, text)
	*s = string(unquoted)
	if err != nil {
		return errNotUTF8
	}
	return nil
}

func decodeBool(text string, b *bool) error {
	if *b = text == "true"; *b {
		return nil
	}
	return expect(text, 'f', "true or false")
}

func expect(text string, first byte, kind string) error {
	switch text[0] {
	case first:
		return nil
	case 'n':
		return fmt.Errorf("must be %s, not null", kind)
	}
	return fmt.Errorf("must be %s", kind)
}

// decodeParsed decodes a string and hands it to parse.
func decodeParsed[T Hash | Rate | Quota | Kind | netip.Prefix](
	value string, result *T, parse func(string) (T, error),
) error {
	var text string
	err := decodeString(value, &text)
	if err == nil {
		*result, err = parse(text)
	}
	return err
}

func decodeTime(value string, t *time.Time) error {
	var text string
	if err := decodeString(value, &text); err != nil {
		return err
	}
	// RFC 3339 allows lower case, and a space for the T as `date --rfc-3339` prints.
	text = strings.Replace(strings.ToUpper(text), " ", "T", 1)
	// Package json is strict where package time takes offsets that it cannot write back.
	// The zero time stands for "never" in Go and for "long ago" in the file.
	if json.Unmarshal([]byte(`"`+text+`"`), t) != nil || t.IsZero() {
		return errors.New("must be an RFC 3339 time, such as 2030-01-31T12:00:00Z")
	}
	return nil
}

// oneLine is the layout of an entry. It passes on whatever "meta" or a locked entry holds.
var oneLine = json.JoinOptions(
	jsontext.SpaceAfterColon(true), jsontext.SpaceAfterComma(true),
	jsontext.PreserveRawStrings(true), json.JoinOptions(lenient...),
)
