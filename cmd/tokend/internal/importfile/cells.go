package importfile

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// This file parses the cells of a CSV table. Any cell may hold a key, even in the
// wrong column, so no error shows one.

var (
	// roundedNumber matches what is left of a long run of digits once a
	// spreadsheet has kept only the first 15: 1.23457E+31, or those digits and zeros.
	roundedNumber = regexp.MustCompile(`^(\d([.,]\d+)?[Ee]\+\d+|\d[.,]\d+[Ee]\d{1,3}|\d{15}0{5,})$`)
	errRounded    = errors.New("a spreadsheet has turned it into a number and lost digits; export it again, with this column as text")

	// hexDigest also matches how PostgreSQL, SQL Server and SQLite mark bytes.
	hexDigest = regexp.MustCompile(`^(?i:\\{1,2}x|0x|x')?([[:xdigit:]]{64})'?$`)
	number    = regexp.MustCompile(`^[\d.,]+$`)
)

func parseDigest(cell string) ([]byte, error) {
	if roundedNumber.MatchString(cell) {
		return nil, errRounded
	}
	if match := hexDigest.FindStringSubmatch(cell); match != nil {
		return hex.DecodeString(match[1])
	}
	standard := strings.NewReplacer("-", "+", "_", "/").Replace(strings.TrimSuffix(cell, "="))
	sum, err := base64.RawStdEncoding.Strict().DecodeString(standard)
	switch {
	case number.MatchString(cell):
		return nil, errRounded
	case err == nil && len(sum) == sha256.Size:
		return sum, nil
	case !utf8.ValidString(cell) || strings.ContainsFunc(cell, unicode.IsControl):
		return nil, errors.New("it holds raw bytes; export them as hex, with hex(…) in SQLite")
	}
	return nil, errors.New("not a SHA-256 digest, which is 64 hex digits or 44 characters of base64; a key's own text goes in the column token")
}

// checkTokenCell refuses text that stands for a key but is not the key. Stored,
// it would lock the key's owner out, and might be easy to guess.
func checkTokenCell(cell string) error {
	contains := func(mask string) bool { return strings.Contains(cell, mask) }
	switch {
	case roundedNumber.MatchString(cell):
		return errRounded
	case slices.ContainsFunc([]string{"****", "####", "...", "…", "•"}, contains):
		return errors.New("the key is masked or cut short; export the whole key, or its digest as sha256")
	case strings.ContainsAny(cell[:1], `'"`), strings.HasPrefix(cell, `="`):
		return errors.New("the key starts with a quote, as a spreadsheet marks text; remove the quotes")
	}
	return nil
}

// splitList reads "a b", "a,b", PostgreSQL's {a,b} and JSON's ["a","b"].
func splitList(cell string) (items []string) {
	last := len(cell) - 1
	if last < 1 || !(cell[0] == '{' && cell[last] == '}' || cell[0] == '[' && cell[last] == ']') {
		return strings.FieldsFunc(cell, func(r rune) bool { return r == ',' || r == ';' || unicode.IsSpace(r) })
	}
	// In an array a space does not separate: {"read only"} must not grant "read".
	for item := range strings.SplitSeq(cell[1:last], ",") {
		if item = strings.TrimSpace(item); item != "" && !isNull(item) {
			if len(item) > 1 && strings.ContainsAny(item[:1], `"'`) && item[0] == item[len(item)-1] {
				item = item[1 : len(item)-1]
			}
			items = append(items, item)
		}
	}
	return items
}
