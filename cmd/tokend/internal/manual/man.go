package manual

import (
	"fmt"
	"strings"
)

// Man returns the manual as tokend(1).
func (m Manual) Man() string {
	var p manPage
	fmt.Fprintf(&p, ".TH TOKEND 1 \"%s\" \"tokend %s\"\n", m.Date, roffCode(m.Version))
	p.WriteString(".nr HY 0\n.nh\n.ad l\n") // a hyphen added to a flag would read as part of it
	p.section("Name")
	p.text(`tokend \- ` + roff(m.Summary))
	m.write(&p)
	return p.String()
}

type manPage struct {
	strings.Builder
	afterHeading bool // a paragraph has begun already
}

func (p *manPage) section(title string)    { p.heading(".SH", strings.ToUpper(title)) }
func (p *manPage) subsection(title string) { p.heading(".SS", title) }

func (p *manPage) heading(macro, title string) {
	fmt.Fprintln(p, macro, title)
	p.afterHeading = true
}

func (p *manPage) paragraph(text string) {
	p.beginParagraph()
	p.text(roff(text))
}

func (p *manPage) commands(lines ...string) {
	p.beginParagraph()
	p.WriteString(".RS 4\n.EX\n")
	for _, line := range lines {
		p.text(roffCode(line))
	}
	p.WriteString(".EE\n.RE\n")
}

func (p *manPage) table(_ string, items []Item) {
	for _, item := range items {
		p.WriteString(".TP\n")
		p.text(roffBold(item.Name))
		p.text(roff(item.Meaning))
	}
}

func (p *manPage) beginParagraph() {
	if !p.afterHeading {
		p.WriteString(".PP\n")
	}
}

// text writes a line that roff cannot take for a request.
func (p *manPage) text(line string) {
	if strings.HasPrefix(line, ".") || strings.HasPrefix(line, "'") {
		p.WriteString(`\&`)
	}
	fmt.Fprintln(p, line)
	p.afterHeading = false
}

var (
	roffProse = strings.NewReplacer(`\`, `\e`).Replace
	// Code must come out as the ASCII that a shell needs, and not as typography.
	roffCode = strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, `"`, `\(dq`, "`", `\(ga`, "~", `\(ti`, "^", `\(ha`).Replace
)

func roffBold(code string) string { return `\fB` + roffCode(code) + `\fR` }

func roff(text string) string { return mapSpans(text, roffProse, roffBold) }
