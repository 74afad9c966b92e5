//go:build integration

package compat

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

const (
	chosenSecret = "a chosen secret"
	// The hash of chosenSecret, from "openssl passwd -5".
	cryptHash = "$5$compat$q5yiJbr3iIKjyE2FTN/l6hYLYw4fC5JQl/8CvXdBjw3"
)

// A credential is what a client presents, and the reason that it must get.
type credential struct{ id, secret, reason string }

// fillStore writes an entry of each kind, and returns a credential for each secret.
func fillStore(t *testing.T, tokend *rig.Host) []credential {
	rig.Must(t, tokend.Write(fmt.Sprintf(`{"version": 1, "tokens": {
		"meta": {"hash": %[1]q, "meta": {"owner": "storage team", "racks": [4, 7]}},
		"expired": {"hash": %[1]q, "expires": "2020-01-01T00:00:00Z"},
		"mistyped": {"hash": %[1]q, "disabeld": true}}}`, cryptHash)))
	credentials := []credential{
		{"meta", chosenSecret, "accepted"},
		{"meta", "another secret", "invalid"},
		{"expired", chosenSecret, "expired"},
		{"mistyped", chosenSecret, "invalid"},
		{"jürgen", chosenSecret, "accepted"},
		{"chosen", chosenSecret, "accepted"},
		{"ci", tokend.Must("create", "ci", "--scope", "deploy,repo:read", "--expires", "90d", "--comment", `café "main"`), "accepted"},
		{"ci", tokend.Must("rotate", "ci", "--grace", "1d", "--scheme", "sha256"), "accepted"},
		{"off", tokend.Must("create", "off", "--scheme", "sha256"), "disabled"},
	}
	tokend.MustWith("jürgen:"+cryptHash, "import", "-", "--from", "htpasswd", "--scope", "registry")
	tokend.MustWith(chosenSecret, "create", "chosen", "--secret-stdin")
	tokend.Must("disable", "off")
	return credentials
}

// verifyAll starts a daemon, checks each verdict, and stops it, which saves last use.
func verifyAll(t *testing.T, tokend *rig.Host, credentials []credential) {
	t.Helper()
	daemon := tokend.StartDaemon()
	for _, c := range credentials {
		out, err := tokend.Run(c.secret, "verify", c.id, "--json")
		if (err == nil) != (c.reason == "accepted") || err != nil && flatten(t, out)["/reason"] != c.reason {
			t.Errorf("%s: got %s (%v), want %s", c.id, out, err, c.reason)
		}
	}
	rig.Must(t, daemon.Stop())
}

func TestUpgradeOpensTheStoreAndLastUseWhole(t *testing.T) {
	forEachRelease(t, func(t *testing.T, r *release) {
		released, current := r.bothVersions(t)
		credentials := fillStore(t, released)
		verifyAll(t, released, credentials)
		before := flatten(t, released.Must("list", "--json"))
		if before["/1/id"] != "ci" || before["/1/last_used"] == "<nil>" || before["/1/previous/0/last_used"] == "<nil>" {
			t.Fatalf("the release saved no last use: %v", before)
		}
		wantFields(t, current.Must("list", "--json"), before)

		// Last use must also survive being loaded and saved by the new daemon.
		rig.Must(t, current.StartDaemon().Stop())
		maps.DeleteFunc(before, func(field, _ string) bool { return strings.HasSuffix(field, "/tracked_until") })
		wantFields(t, current.Must("list", "--json"), before)
		verifyAll(t, current, credentials)
	})
}

func TestEditKeepsTheBytesOfReleasedEntries(t *testing.T) {
	forEachRelease(t, func(t *testing.T, r *release) {
		released, current := r.bothVersions(t)
		fillStore(t, released)
		before, err := os.ReadFile(current.File)
		rig.Must(t, err)
		current.Must("create", "extra")
		current.Must("delete", "extra")
		after, err := os.ReadFile(current.File)
		rig.Must(t, err)
		if string(after) != string(before) {
			t.Errorf("got\n%s\nwant\n%s", after, before)
		}
	})
}

func TestDowngradeOpensAStoreWithoutNewFields(t *testing.T) {
	released, current := latest.bothVersions(t)
	credentials := fillStore(t, current)
	wantFields(t, current.Must("list", "--json"), flatten(t, released.Must("list", "--json")))
	verifyAll(t, current, credentials)
	verifyAll(t, released, credentials)
}

// wantFields checks that a JSON document has each of these fields. It may have
// more, and the wording of a fault may differ.
func wantFields(t *testing.T, document string, want map[string]string) {
	t.Helper()
	got := flatten(t, document)
	for field, value := range want {
		if got[field] != value && !(strings.HasSuffix(field, "/fault") && value != "" && got[field] != "") {
			t.Errorf("%s is %q, want %q", field, got[field], value)
		}
	}
}

// flatten returns the scalars of a JSON document by their paths, such as "/0/scopes/1".
func flatten(t *testing.T, document string) map[string]string {
	t.Helper()
	var root any
	rig.Must(t, json.Unmarshal([]byte(document), &root))
	fields := make(map[string]string)
	var walk func(path string, value any)
	walk = func(path string, value any) {
		switch value := value.(type) {
		case map[string]any:
			for name, member := range value {
				walk(path+"/"+name, member)
			}
		case []any:
			for i, element := range value {
				walk(fmt.Sprint(path, "/", i), element)
			}
		default:
			fields[path] = fmt.Sprint(value)
		}
	}
	walk("", root)
	return fields
}
