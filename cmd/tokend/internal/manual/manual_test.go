package manual

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"
)

type place struct {
	Line int `json:"line,omitzero"`
}

type sample struct {
	Names []string   `json:"names"`
	Until *time.Time `json:"until"`
	Notes []struct {
		place
	} `json:"notes"`
	Hidden bool `json:"-"`
}

var sampleMeanings = map[string]string{"names": "a", "until": "b", "notes": "c", "notes[].line": "d"}

func TestReportHasEveryFieldWithItsType(t *testing.T) {
	r, err := ReportOf[sample](sampleMeanings)
	want := []Item{
		{"names", "Array of strings: a."}, {"until", "Time or null: b."},
		{"notes", "Array of objects: c."}, {"notes[].line", "Number, or absent: d."},
	}
	if err != nil || !slices.Equal(r.Fields, want) {
		t.Errorf("got %q, %v; want %q", r.Fields, err, want)
	}
}

func TestReportRefusesToDrift(t *testing.T) {
	lacking, surplus := maps.Clone(sampleMeanings), maps.Clone(sampleMeanings)
	delete(lacking, "notes[].line")
	surplus["gone"] = "e"
	for field, meanings := range map[string]map[string]string{"notes[].line": lacking, "gone": surplus} {
		if _, err := ReportOf[sample](meanings); err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("got %v, want an error about %s", err, field)
		}
	}
}

func TestTextStaysText(t *testing.T) {
	m := Manual{Files: []Item{{"a|b", ".htpasswd has \\n,\n*stars* and `--x '_'`"}}}
	for page, want := range map[string]string{
		m.Markdown(): "| `a\\|b` | .htpasswd has \\\\n, \\*stars\\* and `--x '_'` |\n",
		m.Man():      "\n" + `\&.htpasswd has \en, *stars* and \fB\-\-x \(aq_\(aq\fR` + "\n",
	} {
		if !strings.Contains(page, want) {
			t.Errorf("%q is not in\n%s", want, page)
		}
	}
}
