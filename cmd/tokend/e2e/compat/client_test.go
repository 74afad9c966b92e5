//go:build integration

package compat

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// One program, built with either version of the Go client, must print the same
// against either daemon.
func TestEitherClientWorksWithEitherDaemon(t *testing.T) {
	released, current := latest.bothVersions(t)
	released.Must("init")
	t.Setenv("TOKEN", released.Must("create", "ci", "--scope", "read", "--expires", "2099-01-01"))
	released.MustWith("caf\xe9", "create", "latin", "--secret-stdin")
	released.MustWith("caf\xe9", "create", "off", "--secret-stdin")
	released.Must("disable", "off")

	source, err := filepath.Abs("testdata/client/main.go")
	rig.Must(t, err)
	clients := [][2]string{{"released", latest.source}, {"current", "."}}
	for _, c := range clients {
		output(t, c[1], "go", "build", "-o", filepath.Join(current.Dir, c[0]), source)
	}

	var want string
	for i, tokend := range []*rig.Host{released, current} {
		daemon := tokend.StartDaemon()
		for _, c := range clients {
			got := output(t, ".", filepath.Join(current.Dir, c[0]), tokend.Socket)
			if want == "" {
				want = got
			}
			if got != want {
				t.Errorf("the %s client and the %s daemon give\n%s\nwant\n%s", c[0], clients[i][0], got, want)
			}
		}
		rig.Must(t, daemon.Stop())
	}
	for _, outcome := range []string{"200 ci [read] 2099", "200 latin", "refused: scope", "refused: disabled", "403 Forbidden", "3 <nil> <nil>"} {
		if !strings.Contains(want, outcome) {
			t.Errorf("no request gave %q:\n%s", outcome, want)
		}
	}
}
