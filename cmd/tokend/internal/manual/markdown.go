package manual

import (
	"fmt"
	"strings"
)

// Markdown returns the manual as docs/cli.md.
func (m Manual) Markdown() string {
	var p markdownPage
	p.WriteString("<!-- Generated from the command definitions by \"make docs\". Do not edit. -->\n\n# The command line\n")
	m.write(&p)
	return p.String()
}

type markdownPage struct{ strings.Builder }

func (p *markdownPage) section(title string)    { fmt.Fprintf(p, "\n## %s\n", title) }
func (p *markdownPage) subsection(title string) { fmt.Fprintf(p, "\n### %s\n", title) }
func (p *markdownPage) paragraph(text string)   { fmt.Fprintf(p, "\n%s\n", markdown(text)) }

func (p *markdownPage) commands(lines ...string) {
	fmt.Fprintf(p, "\n```sh\n%s\n```\n", strings.Join(lines, "\n"))
}

func (p *markdownPage) table(heading string, items []Item) {
	fmt.Fprintf(p, "\n| %s | Meaning |\n|---|---|\n", heading)
	cell := strings.NewReplacer("|", `\|`).Replace // even code does not shield a bar
	for _, item := range items {
		fmt.Fprintf(p, "| `%s` | %s |\n", cell(item.Name), cell(markdown(item.Meaning)))
	}
}

var markdownEscapes = strings.NewReplacer(`\`, `\\`, "*", `\*`, "_", `\_`, "<", `\<`, "[", `\[`, "$", `\$`, "&", `\&`)

func markdown(text string) string {
	return mapSpans(text, markdownEscapes.Replace, func(code string) string { return "`" + code + "`" })
}
