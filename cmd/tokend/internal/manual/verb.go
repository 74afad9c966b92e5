package manual

import (
	"regexp"
	"strings"

	"github.com/urfave/cli/v2"
)

// A Verb is a command as the manual and the completions see it.
type Verb struct {
	Names                []string // its own, then its aliases
	Arguments            string   // their rule, such as "ID..." or "a|b [HOST]"
	Summary, Description string
	Examples             []string
	Flags                []Flag
	JSON                 string // Markdown on what --json prints
}

// A Flag is one of a verb's flags.
type Flag struct {
	Name      string
	Value     string // what its value is called; empty for a switch
	Usage     string
	Default   string
	Variables []string
	TakesFile bool
	Choices   []string // its values, if there are only a few
}

// mention matches what the help writes plainly and a page sets as code.
var mention = regexp.MustCompile(`\B--[a-z][a-z0-9-]*|"tokend [a-z -]+"|\$[A-Z]+`)

func markCode(text string) string {
	return mention.ReplaceAllStringFunc(text, func(code string) string { return "`" + strings.Trim(code, `"`) + "`" })
}

// VerbOf reads a command's definition. choices has the values of flags by name.
func VerbOf(command *cli.Command, choices map[string][]string) Verb {
	return Verb{
		Names: command.Names(), Arguments: command.ArgsUsage,
		Summary: markCode(command.Usage), Description: markCode(command.Description),
		Examples: strings.Split(command.UsageText, "\n"),
		Flags:    FlagsOf(command.VisibleFlags(), choices),
	}
}

// FlagsOf reads the definitions of flags.
func FlagsOf(definitions []cli.Flag, choices map[string][]string) (flags []Flag) {
	for _, definition := range definitions {
		d, name := definition.(cli.DocGenerationFlag), definition.Names()[0]
		f := Flag{Name: name, Usage: markCode(d.GetUsage()), Variables: d.GetEnvVars(), Choices: choices[name]}
		if d.TakesValue() {
			// The library's convention: the first backquoted word names the value.
			f.Value, f.Default = "VALUE", strings.Trim(d.GetDefaultText(), `"`)
			if spans := strings.Split(d.GetUsage(), "`"); len(spans) > 2 {
				f.Value = spans[1]
			}
		}
		if text, ok := definition.(*cli.StringFlag); ok {
			f.TakesFile = text.TakesFile
		}
		flags = append(flags, f)
	}
	return flags
}
