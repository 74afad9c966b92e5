// Package manual turns the definitions of the command line into a Markdown page,
// a man page and completion scripts, so that none can drift from the program.
package manual

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/cpuguy83/go-md2man/v2/md2man"
)

// A Manual holds what the pages and the scripts are made from.
type Manual struct {
	Summary string
	Flags   []Flag // those that every verb takes
	Verbs   []Verb

	Opening, Closing string // Markdown sections before and after the verbs
}

// Markdown returns the manual as docs/cli.md.
func (m Manual) Markdown() string {
	return "<!-- Generated from the command definitions by \"make docs\". Do not edit. -->\n" +
		"\n# The command line\n\n" + m.body()
}

// Man returns the manual as tokend(1).
func (m Manual) Man(version, date string) string {
	page := "## Name\n\ntokend - " + m.Summary + "\n\n" + m.body()
	roff := md2man.Render([]byte(sectionHeading.ReplaceAllStringFunc(page, strings.ToUpper)))
	return fmt.Sprintf(".TH TOKEND 1 %q \"tokend %s\"\n.ad l\n", date, version) + roffFixes.Replace(string(roff))
}

var sectionHeading = regexp.MustCompile(`(?m)^## .*`)

// roffFixes sets examples apart, and makes hyphens and quotes come out as the
// ASCII that a shell needs, where groff would print typographic ones.
var roffFixes = strings.NewReplacer(
	"\n\n.EX", "\n.IP\n.EX", "\n\n.", "\n.", `\\`, `\e`, `\-`, `\-`, "-", `\-`, "'", `\(aq`,
)

func (m Manual) body() string {
	var page strings.Builder
	page.WriteString(m.Opening + "\nEvery verb takes these flags:\n\n")
	for _, f := range m.Flags {
		page.WriteString(f.item())
	}
	page.WriteString("\n## Verbs\n")
	for i, v := range m.Verbs {
		fmt.Fprintf(&page, "\n### tokend %s\n\n",
			markdown(strings.TrimSpace(strings.Join(v.Names, ", ")+" "+v.Arguments)))
		fmt.Fprintf(&page, "%s\n\n", markdown(strings.TrimSpace(sentence(v.Summary)+" "+v.Description)))
		fmt.Fprintf(&page, "```sh\n%s\n```\n", strings.Join(v.Examples, "\n"))

		if len(v.Flags) > 0 {
			page.WriteString("\n")
		}
		page.WriteString(flagList(v, m.Verbs[:i]))
		if v.JSON != "" {
			page.WriteString("- `--json`: " + v.JSON + "\n")
		}
	}
	page.WriteString("\n" + m.Closing)
	return page.String()
}

// flagList explains a verb's flags. Where very many are those of an earlier verb, it names that verb instead.
func flagList(v Verb, earlier []Verb) (list string) {
	const veryMany = 8
	flags := slices.DeleteFunc(slices.Clone(v.Flags), func(f Flag) bool { return f.Name == "json" }) // has its own text
	var reference string
	for _, other := range earlier {
		inOther := func(f Flag) bool {
			return slices.ContainsFunc(other.Flags, func(g Flag) bool { return g.item() == f.item() })
		}
		same := slices.DeleteFunc(slices.Clone(flags), func(f Flag) bool { return !inOther(f) })
		if len(same) >= veryMany {
			reference += fmt.Sprintf("- `%s`: as for `%s`, above.\n", strings.Join(flagNames(same), "`, `"), other.Names[0])
			flags = slices.DeleteFunc(flags, inOther)
		}
	}
	for _, f := range flags {
		list += f.item()
	}
	return list + reference
}

// item describes the flag as one item of a Markdown list.
func (f Flag) item() string {
	text := "- `" + strings.TrimSpace("--"+f.Name+" "+f.Value) + "`"
	for _, variable := range f.Variables {
		text += " (`" + variable + "`)"
	}
	text += ": " + markdown(f.Usage) + "."
	if f.Default != "" {
		text += " Default `" + f.Default + "`."
	}
	return text + "\n"
}

// sentence turns a verb's one-line summary into a sentence.
func sentence(phrase string) string { return strings.ToUpper(phrase[:1]) + phrase[1:] + "." }

var markdownEscapes = strings.NewReplacer(`\`, `\\`, "*", `\*`, "_", `\_`, "<", `\<`, "\n", " ")

// markdown escapes help text, in which `backquotes` mark code and all else is literal.
func markdown(text string) string {
	spans := strings.Split(text, "`")
	for i := 0; i < len(spans); i += 2 {
		spans[i] = markdownEscapes.Replace(spans[i])
	}
	return strings.Join(spans, "`")
}
