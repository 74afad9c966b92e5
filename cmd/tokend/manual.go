package main

import (
	_ "embed"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/cmd/tokend/internal/manual"
)

// manualVerb is for the build, and so is hidden.
func manualVerb() *cli.Command {
	return &cli.Command{
		Name:      "manual",
		Hidden:    true,
		Usage:     "print the manual",
		ArgsUsage: "man|markdown",
		UsageText: "tokend manual man > tokend.1",
		Action: func(c *cli.Context) error {
			page := fullManual().Markdown()
			if c.Args().First() == "man" {
				page = fullManual().Man(version, buildDate())
			}
			_, err := os.Stdout.WriteString(page)
			return err
		},
	}
}

// commandLine reads fresh definitions, which no variable has given a value.
func commandLine() manual.Manual {
	m := manual.Manual{Summary: newApp().Usage, Flags: manual.FlagsOf(globalFlags(), flagChoices)}
	for _, verb := range verbs() {
		if !verb.Hidden {
			m.Verbs = append(m.Verbs, manual.VerbOf(verb, flagChoices))
		}
	}
	return m
}

// manualText is the part of the manual that no definition gives. It has the
// sections around the verbs and then, under "# JSON", a paragraph for each verb
// that takes --json.
//
//go:embed manual.md
var manualText string

func fullManual() manual.Manual {
	m := commandLine()
	sections, paragraphs, _ := strings.Cut(manualText, "\n# JSON\n")
	m.Opening, m.Closing, _ = strings.Cut(sections, "\n<!-- verbs -->\n\n")
	for i, verb := range m.Verbs {
		_, text, _ := strings.Cut(paragraphs, "\n"+verb.Names[0]+": ")
		m.Verbs[i].JSON, _, _ = strings.Cut(text, "\n")
	}
	return m
}

// buildDate honours SOURCE_DATE_EPOCH, so that two builds of one commit are alike.
func buildDate() string {
	date := time.Now()
	if seconds, err := strconv.ParseInt(os.Getenv("SOURCE_DATE_EPOCH"), 10, 64); err == nil {
		date = time.Unix(seconds, 0)
	}
	return date.UTC().Format(time.DateOnly)
}
