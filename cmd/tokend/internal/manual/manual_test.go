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

func TestAFlagIsExplainedUnderEachVerbThatTakesIt(t *testing.T) {
	verb := func(name string) Verb {
		return Verb{Names: []string{name}, Summary: "b", Flags: []Flag{{Name: "x", Usage: "its use"}}}
	}
	for _, section := range strings.Split(Manual{Verbs: []Verb{verb("a"), verb("b")}}.Markdown(), "###")[1:] {
		if !strings.Contains(section, "- `--x`: its use.") {
			t.Errorf("--x is not explained in\n%s", section)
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

func TestALongRunOfRepeatedFlagsNamesTheEarlierVerb(t *testing.T) {
	var flags []Flag
	for _, name := range strings.Split("abcdefghz", "") {
		flags = append(flags, Flag{Name: name, Usage: "its use"})
	}
	got := flagList(Verb{Flags: flags}, []Verb{{Names: []string{"create"}, Flags: flags[:8]}})
	want := "- `--z`: its use.\n- `--a`, `--b`, `--c`, `--d`, `--e`, `--f`, `--g`, `--h`: as for `create`, above.\n"
	if got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
