package main

import (
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"
)

const appHelp = `tokend: {{.Usage}}

Usage: tokend VERB [ARGUMENTS] [FLAGS]

Verbs:{{range .VisibleCommands}}
   {{join .Names ", "}}{{"\t"}}{{.Usage}}{{end}}

Flags, before or after the arguments:{{range .VisibleFlags}}
   {{.}}{{end}}

Exit codes: 0 done or accepted, 1 refused, 2 wrong usage, 3 could not do it,
4 stored but not confirmed by every host of a fleet.
"tokend help VERB" has a verb's flags and examples.
`

const verbHelp = `tokend {{.Name}}: {{.Usage}}

Usage: tokend {{.Name}}{{with .ArgsUsage}} {{.}}{{end}} [FLAGS]
{{with .Description}}
{{.}}
{{end}}
Examples:
{{indent 3 .UsageText}}

Flags:{{range .VisibleFlags}}
   {{.}}{{end}}
`

func init() {
	cli.VersionFlag = &cli.BoolFlag{Name: "version", Usage: "print the version", DisableDefaultText: true}
}

func helpVerb() *cli.Command {
	return &cli.Command{
		Name:      "help",
		Usage:     "list the verbs, or explain one",
		ArgsUsage: "[VERB]",
		UsageText: "tokend help rotate",
		Action: func(c *cli.Context) error {
			if c.NArg() == 0 || len(secondWords(c.App, c.Args().First())) > 0 {
				return cli.ShowAppHelp(c)
			}
			if c.App.Command(c.Args().First()) == nil {
				return unknownVerb(c.App, c.Args().First())
			}
			return cli.ShowCommandHelp(c, c.Args().First())
		},
	}
}

// secondWords returns the words that make a verb when they follow first.
func secondWords(app *cli.App, first string) (words []string) {
	for _, verb := range app.Commands {
		if second, ok := strings.CutPrefix(verb.Name, first+" "); ok {
			words = append(words, second)
		}
	}
	return words
}

func unknownVerb(app *cli.App, name string) error {
	if words := secondWords(app, name); len(words) > 0 {
		return hinted{misuse{fmt.Errorf("%s needs %s", name, strings.Join(words, "|"))}, "`tokend help` lists the verbs"}
	}
	return hinted{misuse{fmt.Errorf("unknown verb %s", quoteArgument(name))}, "`tokend help` lists the verbs"}
}
