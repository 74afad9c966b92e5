package main

import (
	"debug/buildinfo"
	"os/exec"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/urfave/cli/v2"
)

func TestHelpHasAnExampleForEachVerb(t *testing.T) {
	for _, verb := range newApp().VisibleCommands() {
		out, err := exec.Command(binary, append(strings.Fields(verb.Name), "--help")...).Output()
		_, examples, _ := strings.Cut(string(out), "Examples:\n")
		if err != nil || !strings.Contains(examples, "tokend "+verb.Name) {
			t.Errorf("%s: %v, and no example in:\n%s", verb.Name, err, out)
		}
	}
}

// A flag may come before its verb, so its name alone must tell whether a value follows.
func TestAFlagIsOfOneKindInEveryVerb(t *testing.T) {
	app := newApp()
	for _, verb := range app.Commands {
		for _, flag := range verb.Flags {
			if name := flag.Names()[0]; flag.(cli.DocGenerationFlag).TakesValue() != takesValue(app, name) {
				t.Errorf("--%s takes no value in %s, but does in another verb", name, verb.Name)
			}
		}
	}
}

func TestEveryFlagWorksInEveryPosition(t *testing.T) {
	app := newApp()
	for _, verb := range app.Commands {
		for _, f := range verb.Flags {
			flag := []string{"--" + f.Names()[0]}
			if takesValue(app, f.Names()[0]) {
				flag = append(flag, "list") // a value that is also a verb
			}
			if flag[0] == "--wait" {
				flag[1] = "5s" // it takes only what looks like a duration
			}
			want := []string{verb.Name, strings.Join(flag, "="), "--", "a", "b"}
			words := []string{verb.Name, "a", "b"}
			for i := range len(words) + 1 {
				args := slices.Concat(words[:i], flag, words[i:])
				if got, err := reorderArgs(app, args); err != nil || !slices.Equal(got, want) {
					t.Errorf("reorderArgs(%q) = %q, %v; want %q", args, got, err, want)
				}
			}
		}
	}
}

func TestEveryFlagOfServeHasAVariable(t *testing.T) {
	for _, flag := range newApp().Command("serve").Flags {
		want := "TOKEND_" + strings.ToUpper(strings.ReplaceAll(flag.Names()[0], "-", "_"))
		if got := flag.(cli.DocGenerationFlag).GetEnvVars(); !slices.Equal(got, []string{want}) {
			t.Errorf("--%s has the variables %q, want %s", flag.Names()[0], got, want)
		}
	}
}

func TestOnlyAListMayBeRepeated(t *testing.T) {
	app := newApp()
	for _, verb := range app.Commands {
		for _, f := range verb.Flags {
			flag := "--" + f.Names()[0]
			_, err := reorderArgs(app, []string{flag + "=1", verb.Name, flag + "=0"})
			if _, isList := f.(*cli.StringSliceFlag); isList && err != nil || !isList && exitCode(err) != exitUsage {
				t.Errorf("%s with %s twice: %v", verb.Name, flag, err)
			}
		}
	}
}

func TestVersionComesFromTheBuildInfo(t *testing.T) {
	for recorded, want := range map[string]string{"v1.2.3": "v1.2.3", "(devel)": "devel", "": "devel"} {
		if got := moduleVersion(&debug.BuildInfo{Main: debug.Module{Version: recorded}}, true); got != want {
			t.Errorf("%q: got %q, want %q", recorded, got, want)
		}
	}
	info, err := buildinfo.ReadFile(binary) // built without make's linker flag
	want := "tokend version " + moduleVersion(info, err == nil) + "\n"
	if got := succeed(t, exec.Command(binary, "--version")); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
