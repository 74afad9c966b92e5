package importfile

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// The limits keep a wrong file from exhausting memory.
const (
	maxFileSize = 64 << 20
	maxLineSize = 1 << 20
	maxAccounts = 1_000_000
)

// ErrTooLarge distinguishes a file that is over the limit from one that cannot be read.
var ErrTooLarge = errors.New("the file is larger than 64 MiB, the limit of one import; split it")

var errTooMany = errors.New("the file has more than 1,000,000 entries, the limit of one import; split it")

var (
	errNUL     = errors.New("it holds a NUL byte; save the file as UTF-8 text")
	errTooLong = errors.New("it is longer than 1 MiB, the limit for one account")
)

// ReadAll reads a file for one of the readers, and stops at the size limit.
func ReadAll(r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, ErrTooLarge
	}
	return data, err
}

// decode takes a file as UTF-8 unless its byte order mark says UTF-16.
func decode(data []byte) (string, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return string(text), err
}

// eachLine calls visit with every line that is not blank, without the space
// around it, and puts the line's number on any error.
func eachLine(data []byte, visit func(number int, line string) error) error {
	text, err := decode(data)
	if err != nil {
		return err
	}
	number := 0
	for line := range strings.Lines(text) {
		number++
		// Joining files with cat leaves their byte order marks in the middle.
		line = strings.Trim(strings.TrimPrefix(line, "\ufeff"), " \t\r\n")
		switch {
		case line == "":
		case len(line) > maxLineSize:
			err = errTooLong
		case strings.Contains(line, "\x00"):
			err = errNUL
		case strings.Contains(line, "\r"):
			// Otherwise a comment could hide the rest of the file.
			err = errors.New("it holds a carriage return; save the file with LF or CRLF line endings")
		default:
			err = visit(number, line)
		}
		if err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
	}
	return nil
}

// cutWord splits a line at its first run of spaces.
func cutWord(line string) (word, rest string) {
	const spaces = " \t\u00a0" // text copied from a web page has no-break spaces
	i := strings.IndexAny(line, spaces)
	if i < 0 {
		return line, ""
	}
	return line[:i], strings.TrimLeft(line[i:], spaces)
}

// setComment refuses what the store, being JSON, cannot hold.
func setComment(comment *string, text string) error {
	if !utf8.ValidString(text) {
		return errors.New("the comment is not UTF-8; save the file as UTF-8")
	}
	*comment = text
	return nil
}
