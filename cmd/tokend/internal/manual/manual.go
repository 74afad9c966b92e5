// Package manual turns the definitions of the command line into a man page, a
// Markdown page and completion scripts, so that none can drift from the program.
//
// In any text that it is given, `backquotes` mark code and all else is literal.
package manual

import (
	"fmt"
	"slices"
	"strings"
)

// A Manual is all that the pages and the scripts are made from.
type Manual struct {
	Summary       string
	Version, Date string // for the man page's footer
	Introduction  []string
	Flags         []Flag // those that every verb takes
	Verbs         []Verb

	ExitCodes []Item
	Variables []Item // besides those of the flags
	Files     []Item
	SeeAlso   string
}

// An Item is a row of a table: a name, and what it means.
type Item struct{ Name, Meaning string }

// A page is a format that the manual can be set in.
type page interface {
	section(title string)
	subsection(title string)
	paragraph(text string)
	commands(lines ...string)
	table(heading string, items []Item)
}

func (m Manual) write(p page) {
	p.section("Synopsis")
	p.commands("tokend VERB [ARGUMENTS] [FLAGS]", "tokend --version")
	p.section("Description")
	for _, text := range m.Introduction {
		p.paragraph(text)
	}
	p.table("Flag of every verb", flagItems(m.Flags))

	p.section("Verbs")
	var verbs []Item
	for _, v := range m.Verbs {
		verbs = append(verbs, Item{strings.Join(v.Names, ", "), sentence(v.Summary)})
	}
	p.table("Verb", verbs)
	for _, v := range m.Verbs {
		v.write(p)
	}

	p.section("Exit status")
	p.table("Code", m.ExitCodes)
	p.section("Environment")
	p.paragraph("A flag wins over its variable.")
	p.table("Variable", slices.Concat(m.flagVariables(), m.Variables))
	p.section("Files")
	p.table("Path", m.Files)
	p.section("See also")
	p.paragraph(m.SeeAlso)
}

func (v Verb) write(p page) {
	name := "tokend " + v.Names[0]
	p.subsection(name)
	p.commands(strings.TrimSpace(name+" "+v.Arguments) + " [FLAGS]")
	p.paragraph(strings.TrimSpace(sentence(v.Summary) + " " + v.Description))
	if len(v.Flags) > 0 {
		p.table("Flag", flagItems(v.Flags))
	}
	p.paragraph("For example:")
	p.commands(v.Examples...)
	if v.Report.Summary != "" {
		p.paragraph(v.Report.Summary)
	}
	if len(v.Report.Fields) > 0 {
		p.table("Field", v.Report.Fields)
	}
}

func flagItems(flags []Flag) (items []Item) {
	for _, f := range flags {
		meaning := sentence(f.Usage)
		if f.Default != "" {
			meaning += fmt.Sprintf(" Default: `%s`.", f.Default)
		}
		for _, variable := range f.Variables {
			meaning += fmt.Sprintf(" Variable: `%s`.", variable)
		}
		items = append(items, Item{strings.TrimSpace("--" + f.Name + " " + f.Value), meaning})
	}
	return items
}

// flagVariables says of each variable which flag it sets, and for which verbs.
func (m Manual) flagVariables() (items []Item) {
	add := func(verb string, flags []Flag) {
		for _, f := range flags {
			for _, variable := range f.Variables {
				if i := slices.IndexFunc(items, func(item Item) bool { return item.Name == variable }); i >= 0 {
					items[i].Meaning += ", " + verb
				} else {
					items = append(items, Item{variable, "`--" + f.Name + "` of " + verb})
				}
			}
		}
	}
	add("every verb", m.Flags)
	for _, v := range m.Verbs {
		add("`"+v.Names[0]+"`", v.Flags)
	}
	for i := range items {
		items[i].Meaning += "."
	}
	return items
}

// sentence makes one of a phrase of the help. A first word such as argon2id is
// a name, and keeps its case.
func sentence(phrase string) string {
	word, _, _ := strings.Cut(phrase, " ")
	if word != "" && !strings.ContainsAny(word, "0123456789") {
		phrase = strings.ToUpper(phrase[:1]) + phrase[1:]
	}
	return phrase + "."
}

// mapSpans joins the prose and the code of text, each as its function sets it.
func mapSpans(text string, prose, code func(string) string) string {
	spans := strings.Split(strings.ReplaceAll(text, "\n", " "), "`")
	for i, span := range spans {
		if i%2 == 0 {
			spans[i] = prose(span)
		} else {
			spans[i] = code(span)
		}
	}
	return strings.Join(spans, "")
}
