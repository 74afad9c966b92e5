//go:build integration

package compat

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

const module = "github.com/tokend/tokend"

// An upgradeStep is what the changelog tells users to do about a name that is gone.
type upgradeStep struct {
	name     string
	old, new string // a regular expression, and what replaces it
}

var upgradeSteps = []upgradeStep{
	{"shadow.EditOrCreate", `(?m)^(.*)shadow\.EditOrCreate\((context\.\w+\(\)|\w+), ([^,]+),`, "shadow.Init($2, $3)\n${1}shadow.Edit($2, $3,"},
}

// Each manual has blocks of Go, whole programs in docs/examples, and points to
// the packages' example_test.go. All must compile against this tree, and the
// examples must print what they did. testdata/names has the names that the
// manuals show only in their prose.
func TestTheManualsGoPrograms(t *testing.T) {
	scratch := t.TempDir()
	write := func(text string, path ...string) {
		for _, step := range upgradeSteps {
			text = regexp.MustCompile(step.old).ReplaceAllString(text, step.new)
		}
		file := filepath.Join(scratch, filepath.Join(path...))
		rig.Must(t, os.MkdirAll(filepath.Dir(file), 0o700))
		rig.Must(t, os.WriteFile(file, []byte(text), 0o600))
	}
	for _, r := range []*release{first, latest} {
		programs := output(t, r.source, "find", ".", "-name", "*example_test.go", "-o", "-path", "./docs/*.go")
		if !strings.Contains(programs, "verifycache/example_test.go") || !strings.Contains(programs, "service/main.go") {
			t.Fatalf("the programs of %s were not found: %s", r.commit, programs)
		}
		for path := range strings.FieldsSeq(programs) {
			// No user can have copied an example that needs an internal package.
			if text := readFile(t, r.source, path); !strings.Contains(text, "/internal/") {
				write(text, r.commit, path)
			}
		}
		write(blocksAsProgram(t, r), r.commit, "blocks", "blocks.go")
	}
	write(readFile(t, "testdata/names/names.go"), "names", "names.go")
	write(readFile(t, root, "go.mod"), "go.mod")
	write(readFile(t, root, "go.sum"), "go.sum")
	tree, err := filepath.Abs(root)
	rig.Must(t, err)
	output(t, scratch, "go", "mod", "edit", "-module", "manuals", "-require", module+"@v0.0.0", "-replace", module+"="+tree)
	output(t, scratch, "go", "test", "-vet=off", "./...")
}

func TestTheChangelogHasEachUpgradeStep(t *testing.T) {
	changelog := readFile(t, root, "docs/changelog.md")
	for _, step := range upgradeSteps {
		if !strings.Contains(changelog, step.name) {
			t.Errorf("the changelog does not mention %s", step.name)
		}
	}
}

// declared matches the variables that a block declares at its outer level.
var declared = regexp.MustCompile(`(?m)^(\w+)(?:, (\w+))? :=`)

// blocksAsProgram makes a function of each block of Go in a release's manual.
// testdata/blocks.txt declares what the blocks take for granted.
func blocksAsProgram(t *testing.T, r *release) string {
	pages, err := filepath.Glob(filepath.Join(r.source, "docs", "*.md"))
	rig.Must(t, err)
	var functions string
	for _, page := range pages {
		for _, block := range rig.Blocks(readFile(t, page)) {
			if block.Language != "go" {
				continue
			}
			statements, function, found := strings.Cut(block.Text, "\nfunc ")
			if found {
				functions += "func " + function
			}
			for _, variables := range declared.FindAllStringSubmatch(statements, -1) {
				for name := range strings.FieldsSeq(variables[1] + " " + variables[2]) {
					statements += "\n_ = " + name
				}
			}
			functions += "func _() error {\n" + statements + "\nreturn nil\n}\n"
		}
	}
	if !strings.Contains(functions, "tokend.Verify(") {
		t.Fatalf("the blocks of %s were not found", r.commit)
	}
	return readFile(t, "testdata/blocks.txt") + functions
}
