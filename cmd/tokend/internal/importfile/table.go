package importfile

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

var (
	errNoHeader = errors.New("no header names an id column; start the file with a row such as id,sha256,scopes " +
		"(sqlite3 needs -csv -header, and psql --csv)")

	// decoration matches the rules and the row count that psql and sqlite3 print around a table.
	decoration = regexp.MustCompile(`^([-+]*|\(\d+ rows?\))$`)
	// plainWord is too short to be a foreign token, so an error may show it.
	plainWord = regexp.MustCompile(`^[\w -]{1,19}$`)
)

// A row maps the names of columns to their cells. An empty or NULL cell is absent.
type row map[string]string

// eachRow calls visit with every row below the header, and puts the line's
// number on any error. The header may name only the known columns.
func eachRow(data []byte, known []string, visit func(line int, r row) error) error {
	text, err := decode(data)
	if err != nil {
		return err
	}
	if i := strings.IndexByte(text, 0); i >= 0 {
		return fmt.Errorf("line %d: %w", 1+strings.Count(text[:i], "\n"), errNUL)
	}
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\n\ufeff", "\n").Replace(text)
	if strings.TrimSpace(text) == "" {
		return nil // what sqlite3 prints for no rows
	}
	headerLine, separator := findHeader(text)
	if headerLine == 0 {
		return errNoHeader
	}
	reader := csv.NewReader(strings.NewReader(text))
	reader.Comma, reader.FieldsPerRecord, reader.TrimLeadingSpace = separator, -1, separator != '\t'

	var header []string
	for {
		cells, err := reader.Read()
		if err == io.EOF {
			return nil
		} else if bad, ok := errors.AsType[*csv.ParseError](err); ok {
			return fmt.Errorf("line %d: a double quote is misplaced or not closed; quote the whole cell, and double any quote within it", bad.StartLine)
		} else if err != nil {
			return err
		}
		line, _ := reader.FieldPos(0)
		filled := 0
		for i := range cells {
			if cells[i] = trimCell(cells[i]); !decoration.MatchString(cells[i]) {
				filled++
			}
		}
		switch {
		case filled == 0, line < headerLine && filled == 1: // a blank row, or a title
		case line < headerLine:
			// Sorting a file can move its header down, so this may be an account.
			err = fmt.Errorf("this row is above the header, which is on line %d; remove it, or move it down", headerLine)
		case header == nil:
			header, err = checkHeader(cells, known)
		case slices.EqualFunc(cells, header, strings.EqualFold): // two exports, joined
		default:
			var r row
			if r, err = nameCells(cells, header); err == nil {
				err = visit(line, r)
			}
		}
		if err != nil {
			return fmt.Errorf("line %d: %w", line, err)
		}
	}
}

// findHeader returns the first line that has the cell "id", and the separator
// between its cells. The line is 0 if there is none.
func findHeader(text string) (number int, separator rune) {
	for line := range strings.Lines(text) {
		number++
		for _, separator := range ",;|\t" {
			for cell := range strings.SplitSeq(line, string(separator)) {
				if strings.EqualFold(trimCell(strings.Trim(trimCell(cell), `"`)), "id") {
					return number, separator
				}
			}
		}
	}
	return 0, 0
}

// trimCell removes spaces, and the invisible marks that come with pasted text.
func trimCell(cell string) string {
	return strings.TrimFunc(cell, func(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) })
}

// checkHeader returns the columns' names in lower case. A column may have no
// name, since spreadsheets write empty columns too.
func checkHeader(cells, known []string) (header []string, err error) {
	for i, cell := range cells {
		name := strings.ToLower(cell)
		switch {
		case name == "":
		case !slices.Contains(known, name):
			// To ignore it would be unsafe: it may say which keys are revoked.
			column := fmt.Sprint(i + 1)
			if plainWord.MatchString(cell) {
				column = `"` + cell + `"`
			}
			return nil, fmt.Errorf("column %s is unknown; remove it, or rename it to one of %s", column, strings.Join(known, ", "))
		case slices.Contains(header, name):
			return nil, fmt.Errorf("two columns are named %s", name)
		}
		header = append(header, name)
	}
	return header, nil
}

func nameCells(cells, header []string) (row, error) {
	if len(cells) != len(header) {
		return nil, fmt.Errorf("the header has %d cells and this row has %d; remove notes and totals, and quote any cell that holds the separator", len(header), len(cells))
	}
	r := make(row)
	for i, cell := range cells {
		switch {
		case cell == "" || isNull(cell):
		case header[i] == "":
			return nil, fmt.Errorf("column %d has a value but no name in the header; name it, or remove it", i+1)
		default:
			r[header[i]] = cell
		}
	}
	return r, nil
}

func isNull(cell string) bool { return cell == "NULL" || cell == "null" || cell == `\N` }
