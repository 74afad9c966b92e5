package proof

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

type entry struct {
	Key      string `json:"key,omitempty"`
	Hash     string `json:"hash"`
	Disabled bool   `json:"disabled,omitempty"`
}

// A document is the file as an outside program sees it.
type document struct {
	Version int              `json:"version"`
	Tokens  map[string]entry `json:"tokens"`
}

// A rawDocument keeps every entry as it was written.
type rawDocument struct {
	Version int                        `json:"version"`
	Tokens  map[string]json.RawMessage `json:"tokens"`
}

// inLayout writes one sorted entry a line, as tokend does.
func (d rawDocument) inLayout() []byte {
	var lines []string
	for _, id := range slices.Sorted(maps.Keys(d.Tokens)) {
		lines = append(lines, fmt.Sprintf("    %q: %s", id, d.Tokens[id]))
	}
	return []byte("{\n  \"version\": 1,\n  \"tokens\": {\n" + strings.Join(lines, ",\n") + "\n  }\n}\n")
}

// writeLargeStore writes 3,000 entries whose ids sort before, between and after
// those that the proofs edit, so that a reload reuses most of the previous snapshot.
func writeLargeStore(t *testing.T, box *rig.Host) {
	const value = `{"hash": "{SHA}qvTGHdzF6KLavt4PO0gs2a6pQ00="}`
	doc := rawDocument{Tokens: map[string]json.RawMessage{"padding": []byte(value)}}
	for i := range 600 {
		for _, prefix := range []string{"0-", "a-", "b-", "c-", "z-"} {
			doc.Tokens[fmt.Sprint(prefix, i)] = []byte(value)
		}
	}
	must(t, box.Write(string(doc.inLayout())))
}

// forEachSize runs a proof on a store that is parsed whole, and on one that is not.
func forEachSize(t *testing.T, proof func(t *testing.T, large bool)) {
	t.Run("small", func(t *testing.T) { proof(t, false) })
	t.Run("large", func(t *testing.T) { proof(t, true) })
}
