package main

import (
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/diff"

	"github.com/tokend/tokend/cmd/tokend/internal/manual"
)

func TestCLIReferenceIsCurrent(t *testing.T) {
	t.Setenv("TOKEND_FILE", "/the/builder's/own")
	m := fullManual()
	saved, err := os.ReadFile("../../docs/cli.md")
	if err != nil {
		t.Fatal(err)
	}
	if changes := diff.Diff("docs/cli.md", saved, "the definitions", []byte(m.Markdown())); changes != nil {
		t.Errorf("docs/cli.md is stale; run `make docs`\n%s", changes)
	}
}

func TestManPageKeepsExamplesAsTyped(t *testing.T) {
	if _, err := exec.LookPath("mandoc"); err != nil {
		t.Skip("mandoc is not installed")
	}
	t.Setenv("SOURCE_DATE_EPOCH", "1580428800")
	m := fullManual()
	mandoc := func(args ...string) string {
		cmd := exec.Command("mandoc", args...)
		cmd.Stdin = strings.NewReader(m.Man(version, buildDate()))
		out, _ := cmd.CombinedOutput() // its findings are in the output
		return string(out)
	}
	if findings := mandoc("-T", "lint", "-W", "warning"); findings != "" {
		t.Error(findings)
	}
	text := mandoc("-T", "utf8")
	if !strings.Contains(text, "2020-01-31") {
		t.Error("the man page is not dated by SOURCE_DATE_EPOCH")
	}
	for _, verb := range m.Verbs {
		for _, example := range verb.Examples {
			if !strings.Contains(text, example+"\n") {
				t.Errorf("the man page lacks %q", example)
			}
		}
	}
}

func TestEveryVerbWithJSONDescribesIt(t *testing.T) {
	for _, verb := range fullManual().Verbs {
		takesJSON := slices.ContainsFunc(verb.Flags, func(f manual.Flag) bool { return f.Name == "json" })
		if takesJSON != (verb.JSON != "") {
			t.Errorf("%s takes --json: %t, but manual.md says %q", verb.Names[0], takesJSON, verb.JSON)
		}
	}
}

func TestManualNamesEveryFieldThatIsPrinted(t *testing.T) {
	described := make(map[string]string)
	for _, verb := range fullManual().Verbs {
		described[verb.Names[0]] = verb.JSON
	}
	described["create"] += described["show"]
	dir, field := t.TempDir(), regexp.MustCompile(`"(\w+)":`)
	for _, args := range [][]string{
		{"import", "testdata/import/htpasswd", "--from", "htpasswd", "--argon2-memory", "64"},
		{"create", "ci", "--issue-prefix", "a-"},
		{"set", "mirror", "--secret-stdin"},
		{"verify", "mirror", "--offline"},
		{"show", "mirror"},
		{"check"},
	} {
		out, err := tokendIn(dir, "secret", append(args, "--json")...).Output()
		if err != nil || !field.Match(out) {
			t.Fatalf("%s: got %v and %s", args[0], err, out)
		}
		for _, match := range field.FindAllStringSubmatch(string(out), -1) {
			if !strings.Contains(described[args[0]], "`"+match[1]+"`") {
				t.Errorf("manual.md does not name the field %s of %s", match[1], args[0])
			}
		}
	}
}
