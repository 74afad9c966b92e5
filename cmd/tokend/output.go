package main

import (
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/cmd/tokend/internal/display"
	"github.com/tokend/tokend/cmd/tokend/internal/service"
	"github.com/tokend/tokend/shadow/secret"
)

// A report is a verb's result. Its fields are what --json prints.
type report interface {
	// rows returns the same for people: lines of cells, which are set in columns.
	rows() [][]string
}

// Ids of locked entries, paths and meta need not be well-formed.
var lenientJSON = json.JoinOptions(jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))

func printReport(c *cli.Context, r report) error {
	var out bytes.Buffer
	if c.Bool("json") {
		text, err := json.Marshal(r, lenientJSON)
		if err == nil && !nestsDeeply(text) {
			text, err = jsontext.AppendFormat(nil, text, lenientJSON, jsontext.WithIndent("  "))
		}
		if err != nil {
			return err
		}
		out.WriteString(display.EscapeJSON(string(text)) + "\n")
	} else {
		writeTable(&out, r.rows())
	}
	_, err := out.WriteTo(os.Stdout)
	return err
}

// writeTable sets rows in columns. A very wide cell shifts only the rest of its
// own row, since padding every other row to it could take gigabytes.
func writeTable(out *bytes.Buffer, rows [][]string) {
	widths := make(map[int]int)
	for _, row := range rows {
		for i := range row {
			row[i] = display.Escape(row[i])
			if width := utf8.RuneCountInString(row[i]); width <= secret.MaxIDLen && i < len(row)-1 {
				widths[i] = max(widths[i], width)
			}
		}
	}
	for _, row := range rows {
		var line []byte
		for i, cell := range row {
			line = fmt.Appendf(line, "%-*s  ", widths[i], cell)
		}
		out.Write(append(bytes.TrimRight(line, " "), '\n'))
	}
}

// nestsDeeply reports JSON that is better left on one line. Indented, a meta
// would grow with the square of its depth.
func nestsDeeply(text []byte) bool {
	const maxIndented = 16
	for dec := jsontext.NewDecoder(bytes.NewBuffer(text), lenientJSON); dec.StackDepth() <= maxIndented; {
		if _, err := dec.ReadToken(); err != nil {
			return false
		}
	}
	return true
}

func warn(message string) { tell(slog.LevelWarn, "tokend: warning: "+message) }

// tell writes one line to stderr.
func tell(level slog.Level, line string) {
	fmt.Fprintln(os.Stderr, service.Priority(level)+display.Printable(line))
}

// formatTime is for people. JSON keeps fractions of a second.
func formatTime(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// count returns "1 token" or "2 tokens".
func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}
