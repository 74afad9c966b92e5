//go:build integration

package compat

import (
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

const (
	module  = "github.com/tokend/tokend"
	apidiff = "golang.org/x/exp/cmd/apidiff@v0.0.0-20261211212107-2c960c75c82f"
)

// changedName matches a line of apidiff's report, such as
// "- ./shadow.(*Entry).ID: removed", and captures the package and the top-level name.
var changedName = regexp.MustCompile(`^- \.(/[^.]+)\.\(?\*?(\w+)|^- package ` + module + `(/\S+):`)

// apidiff does not look inside a type of another package, and several exported
// types are aliases of internal ones. So it compares the internal packages too,
// and the test keeps the changes to names that a program can reach.
func TestGoAPI(t *testing.T) {
	public := reachableNames(t, releaseSource)
	for _, name := range []string{"/shadow.Edit", "/api/internal/wire.Status", "/api/internal/lastuse.SecretUse"} {
		if !public[name] {
			t.Fatalf("%s was not found in the released API", name)
		}
	}
	released := filepath.Join(t.TempDir(), "released")
	output(t, releaseSource, "go", "run", apidiff, "-m", "-w", released, module)
	report := output(t, ".", "go", "run", apidiff, "-m", "-incompatible", "-allow-internal", released, module)
	for line := range strings.Lines(report) {
		if match := changedName.FindStringSubmatch(line); match == nil || public[match[1]+"."+match[2]] || public[match[3]] {
			t.Error(strings.TrimSpace(line))
		}
	}
}

// A nameSet holds packages ("/shadow") and top-level names ("/shadow.Edit"),
// relative to the module.
type nameSet map[string]bool

// reachableNames returns the importable packages of the module in dir, their
// exported names, and every type of the module that those lead to.
func reachableNames(t *testing.T, dir string) nameSet {
	exportFiles := make(map[string]string)
	var importable []string
	for line := range strings.Lines(output(t, dir, "go", "list", "-export", "-deps", "-f", "{{.Name}} {{.ImportPath}} {{.Export}}", "./...")) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), " ", 3)
		name, path := fields[0], fields[1]
		exportFiles[path] = fields[2]
		if strings.HasPrefix(path, module) && name != "main" && !strings.Contains(path, "/internal") {
			importable = append(importable, path)
		}
	}
	packages := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(exportFiles[path])
	})
	names := make(nameSet)
	for _, path := range importable {
		pkg, err := packages.Import(path)
		rig.Must(t, err)
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				names[strings.TrimPrefix(path, module)] = true
				names.addType(object.Type())
				names.add(object)
			}
		}
	}
	return names
}

// add reports whether object belongs to the module and is new to the set.
func (s nameSet) add(object types.Object) bool {
	if object.Pkg() == nil {
		return false
	}
	name, ours := strings.CutPrefix(object.Pkg().Path()+"."+object.Name(), module)
	if !ours || s[name] {
		return false
	}
	s[name] = true
	return true
}

func (s nameSet) addType(t types.Type) {
	switch t := types.Unalias(t).(type) {
	case *types.Named:
		for argument := range t.TypeArgs().Types() {
			s.addType(argument)
		}
		if s.add(t.Obj()) {
			s.addType(t.Underlying())
			for method := range t.Methods() {
				s.addMember(method)
			}
		}
	case *types.Struct:
		for field := range t.Fields() {
			s.addMember(field)
		}
	case *types.Interface:
		for method := range t.Methods() {
			s.addMember(method)
		}
	case *types.Signature:
		s.addType(t.Params())
		s.addType(t.Results())
	case *types.Tuple:
		for variable := range t.Variables() {
			s.addType(variable.Type())
		}
	case *types.Map:
		s.addType(t.Key())
		s.addType(t.Elem())
	case interface{ Elem() types.Type }: // a pointer, slice, array or channel
		s.addType(t.Elem())
	}
}

func (s nameSet) addMember(member types.Object) {
	if member.Exported() {
		s.addType(member.Type())
	}
}
