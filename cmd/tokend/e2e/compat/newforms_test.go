//go:build integration

package compat

import (
	"crypto/sha256"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

// A release that ignored a new field would accept a token without its limits.
func TestFirstReleaseLocksEntriesWithNewFields(t *testing.T) {
	const foreignToken = "shop_live_0123456789abcdef0123456789abcdef"
	released, current := first.bothVersions(t)
	rig.Must(t, current.Write(fmt.Sprintf(`{"version": 1, "tokens": {
		"cidrs": {"hash": %[1]q, "cidrs": ["192.0.2.0/24"]},
		"foreign": {"hash": "$foreign-sha256$%[2]x"},
		"issues": {"hash": %[1]q, "issues": {"prefix": "cust-", "scopes": ["read"], "max": 10}},
		"plain": {"hash": %[1]q},
		"rate": {"hash": %[1]q, "rate": "100/m"}}}`, cryptHash, sha256.Sum256([]byte(foreignToken)))))

	// An edit by the release must leave them as they are, and valid for this tree.
	released.Must("create", "extra")
	wantFields(t, current.Must("check", "--json"), map[string]string{"/ok": "true", "/tokens": "6"})
	verifyAll(t, released, []credential{
		{"cidrs", chosenSecret, "invalid"},
		{"foreign", foreignToken, "invalid"},
		{"issues", chosenSecret, "invalid"},
		{"plain", chosenSecret, "accepted"},
		{"rate", chosenSecret, "invalid"},
	})
	for _, id := range []string{"cidrs", "foreign", "issues", "rate"} {
		wantFields(t, released.Must("show", id, "--json"), map[string]string{"/state": "locked"})
	}
}

// A release that served a mirror would ignore its lease.
func TestFirstReleaseRefusesAMirror(t *testing.T) {
	released, current := first.bothVersions(t)
	current.MustWith(chosenSecret, "create", "plain", "--secret-stdin")
	rig.Must(t, shadow.NewEditor(current.File).Install(t.Context(), func(store *shadow.Snapshot) (*shadow.Snapshot, *shadow.Mirror, error) {
		return store, &shadow.Mirror{Fleet: "fleet", Sequence: 1, Nonce: "nonce"}, nil
	}))
	verifyAll(t, current, []credential{{"plain", chosenSecret, "accepted"}})
	before, err := os.ReadFile(released.File)
	rig.Must(t, err)

	verifyAll(t, released, []credential{{"plain", chosenSecret, "unavailable"}})
	if _, err := released.Run("", "delete", "plain"); err == nil || !strings.Contains(err.Error(), "the version is newer than 1") {
		t.Errorf("delete: got %v, want an error about the version", err)
	}
	if after, err := os.ReadFile(released.File); err != nil || string(after) != string(before) {
		t.Errorf("the mirror changed: %v\n%s", err, after)
	}
}

// The latest release must lock only the entries that it does not understand, and keep them through its edits.
func TestLatestReleaseLocksOwnersAndQuotas(t *testing.T) {
	released, current := latest.bothVersions(t)
	sample, err := os.ReadFile("../../../../shadow/testdata/version1-owners.shadow")
	rig.Must(t, err)
	rig.Must(t, current.Write(string(sample)))
	current.MustWith(chosenSecret, "create", "metered", "--secret-stdin", "--quota", "5/d")
	current.MustWith(chosenSecret, "create", "owned", "--secret-stdin", "--owner", "cust-acme")

	released.MustWith(chosenSecret, "create", "plain", "--secret-stdin")
	verifyAll(t, released, []credential{
		{"cust-1", "shop_live_0123456789abcdefghijklmnopqrstuv", "invalid"},
		{"cust-acme", chosenSecret, "invalid"},
		{"metered", chosenSecret, "invalid"},
		{"owned", chosenSecret, "invalid"},
		{"plain", chosenSecret, "accepted"},
	})
	wantFields(t, current.Must("check", "--json"), map[string]string{"/ok": "true", "/tokens": "4"})
}
