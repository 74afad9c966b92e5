package manual

import (
	"slices"
	"strings"
	"testing"
)

func TestHelpTextIsNotTakenForMarkup(t *testing.T) {
	m := Manual{Verbs: []Verb{{Names: []string{"a"}, Summary: ".htpasswd has \\n,\n*stars* and `--x '_'`"}}}
	for page, want := range map[string]string{
		m.Markdown():    "\n.htpasswd has \\\\n, \\*stars\\* and `--x '_'`.\n",
		m.Man("1", "x"): "\n" + `\&.htpasswd has \en, *stars* and \fB\-\-x \(aq_\(aq\fR`,
	} {
		if !strings.Contains(page, want) {
			t.Errorf("%q is not in\n%s", want, page)
		}
	}
}

func TestAFlagThatVerbsDefineAlikeIsDescribedOnce(t *testing.T) {
	verb := func(usage string) Verb {
		return Verb{Names: []string{"a"}, Summary: "b", Flags: []Flag{{Name: "x", Usage: usage}}}
	}
	page := Manual{Verbs: []Verb{verb("common"), verb("special"), verb("common")}}.Markdown()
	for text, want := range map[string]int{"common": 1, "special": 1, "Shared: `--x`": 2} {
		if got := strings.Count(page, text); got != want {
			t.Errorf("%q appears %d times, want %d, in\n%s", text, got, want, page)
		}
	}
}

func TestOnlyTheFirstArgumentOffersWords(t *testing.T) {
	for rule, want := range map[string][]string{"init|forget [HOST]": {"init", "forget"}, "[a|b]": {"a", "b"}, "ID...": nil, "": nil} {
		if got := (Manual{}).argumentWords(Verb{Arguments: rule}); !slices.Equal(got, want) {
			t.Errorf("%q offers %q, want %q", rule, got, want)
		}
	}
}
