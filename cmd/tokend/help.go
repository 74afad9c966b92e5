package main

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow"
)

const appHelp = `tokend: {{.Usage}}

Usage: tokend VERB [ARGUMENTS] [FLAGS]

Verbs:{{range .VisibleCommands}}
   {{join .Names ", "}}{{"\t"}}{{.Usage}}{{end}}

Flags, before or after the arguments:{{range .VisibleFlags}}
   {{.}}{{end}}

Exit codes: 0 done or accepted, 1 refused, 2 wrong usage, 3 could not do it.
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
			if c.NArg() == 0 {
				return cli.ShowAppHelp(c)
			}
			if c.App.Command(c.Args().First()) == nil {
				return unknownVerb(c.Args().First())
			}
			return cli.ShowCommandHelp(c, c.Args().First())
		},
	}
}

func unknownVerb(name string) error {
	return hinted{misuse{fmt.Errorf("unknown verb %s", shadow.Quote(name))}, "`tokend help` lists the verbs"}
}
