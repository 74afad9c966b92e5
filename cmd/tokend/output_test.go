package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestDeepMetaIsPrintedInProportionToTheFile(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	meta := `{"a":` + strings.Repeat("[", 9000) + strings.Repeat("]", 9000) + "}"
	store := `{"version": 1, "tokens": {"deep": {"hash": "{SHA}qUqP5cyxm6YcTAhz05Hph5gvu9M=", "meta": ` + meta + `}}}`
	if err := os.WriteFile(filepath.Join(dir, "token.shadow"), []byte(store), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, command := range []string{"list --json", "show deep --json", "show deep", "rotate deep --scheme sha256 --json"} {
		out := succeed(t, tokendIn(dir, "", strings.Fields(command)...))
		if len(out) > 2*len(store) || !strings.Contains(out, strings.Repeat("[", 9000)) || strings.HasSuffix(command, "--json") && !json.Valid([]byte(out)) {
			t.Errorf("%s printed %d bytes of a file of %d: %.100s", command, len(out), len(store), out)
		}
	}
}
