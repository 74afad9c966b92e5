//go:build integration

package compat

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

var (
	verbsInHelp    = regexp.MustCompile(`(?m)^   ([a-z]+(?:,? [a-z]+)*)  `)
	flagsInHelp    = regexp.MustCompile(`(?m)^   (--[a-z0-9-]+)`)
	variableInHelp = regexp.MustCompile(`\[(\$[A-Z_]+)\]`)
)

func TestVerbsFlagsAndVariablesRemain(t *testing.T) {
	released, current := latest.bothVersions(t)
	verbs := find(verbsInHelp, released.Must("help"))
	if !slices.Contains(verbs, "revoke") || !slices.Contains(verbs, "fleet join") {
		t.Fatalf("cannot read the released verbs: got %q", verbs)
	}
	for _, verb := range append(verbs, "manual") {
		help := append([]string{"help"}, strings.Fields(verb)...)
		before, after := released.Must(help...), current.Must(help...)
		for _, pattern := range []*regexp.Regexp{flagsInHelp, variableInHelp} {
			names := find(pattern, before)
			if len(names) == 0 {
				t.Errorf("%s matches nothing in the released help for %s", pattern, verb)
			}
			for _, name := range names {
				if !slices.Contains(find(pattern, after), name) {
					t.Errorf("%s no longer takes %s", verb, name)
				}
			}
		}
	}
}

// find returns what pattern captures in text, split at commas.
func find(pattern *regexp.Regexp, text string) (names []string) {
	for _, match := range pattern.FindAllStringSubmatch(text, -1) {
		names = append(names, strings.Split(match[1], ", ")...)
	}
	return names
}

func TestStatusFieldsAndMetricsRemain(t *testing.T) {
	released, current := latest.bothVersions(t)
	token := released.Must("create", "ci")
	var statuses []string
	var metrics []map[string]float64
	for _, tokend := range []*rig.Host{released, current} {
		daemon := tokend.StartDaemon()
		tokend.MustWith(token, "verify")
		samples, err := tokend.Metrics()
		rig.Must(t, err)
		statuses, metrics = append(statuses, tokend.Must("status", "--json")), append(metrics, samples)
		rig.Must(t, daemon.Stop())
	}
	after := flatten(t, statuses[1])
	for field := range flatten(t, statuses[0]) {
		if _, ok := after[field]; !ok {
			t.Errorf("status --json no longer has %s", field)
		}
	}
	for name := range metrics[0] {
		if _, ok := metrics[1][name]; !ok && strings.HasPrefix(name, "tokend_") {
			t.Errorf("/metrics no longer has %s", name)
		}
	}
}
