package shadow

// The functions here decode JSON that is known to be well-formed, with the
// strictness that an entry needs: no null, no field twice, no other letter
// case. They carry on past a fault and return the first. Decoded strings share
// memory with the text, which halves the size of a large snapshot.

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"

	"github.com/go-json-experiment/json/jsontext"
)

var (
	errUnknownField = errors.New("unknown field")
	errNotUTF8      = errors.New("it is not UTF-8; save the file as UTF-8")

	// lenient lets the syntax pass over faults that lock one entry, not the file.
	lenient = []jsontext.Options{jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)}

	// fieldLike matches what may be quoted as a mistyped field. Anything else could be a secret.
	fieldLike = regexp.MustCompile(`^[A-Za-z_ -]{1,16}$`)

	decoders = sync.Pool{New: func() any { return new(jsontext.Decoder) }}
)

// children returns the text of an array's items, or of an object's names and values in turn.
func children(text string) ([]string, error) {
	dec := decoders.Get().(*jsontext.Decoder)
	defer decoders.Put(dec)
	dec.Reset(strings.NewReader(text), lenient...)
	if _, err := dec.ReadToken(); err != nil {
		return nil, errSyntax
	}
	parts := make([]string, 0, 10)
	for kind := dec.PeekKind(); kind != '}' && kind != ']'; kind = dec.PeekKind() {
		part, err := dec.ReadValue()
		if err != nil {
			return nil, errSyntax
		}
		end := int(dec.InputOffset())
		parts = append(parts, text[end-len(part):end])
	}
	return parts, nil
}

func decodeObject(text string, decodeField func(field, value string) error) error {
	if err := expect(text, '{', "an object"); err != nil {
		return err
	}
	parts, fault := children(text)
	seen := make(map[string]bool)
	for i := 0; i < len(parts); i += 2 {
		var field string
		err := decodeString(parts[i], &field)
		err = cmp.Or(err, decodeField(field, parts[i+1]))
		if seen[field] {
			err = errors.New("given twice")
		}
		seen[field] = true
		switch {
		case err == nil || fault != nil:
		case fieldLike.MatchString(field):
			fault = fmt.Errorf("%q: %w", field, err)
		default:
			fault = errUnknownField
		}
	}
	return fault
}

func decodeArray[T string | Credential](text string, items *[]T, decodeItem func(string, *T) error) error {
	if err := expect(text, '[', "an array"); err != nil {
		return err
	}
	parts, fault := children(text)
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
