package main

import (
	"bytes"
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

func TestOneWideCellDoesNotWidenOtherRows(t *testing.T) {
	wide := strings.Repeat("scope,", 1000)
	var out bytes.Buffer
	writeTable(&out, [][]string{{"a title that is no column"}, {"ID", "SCOPES", "COMMENT"}, {"étage", wide, "x"}, {"ci", "-", ""}, {"a\tb", "read", "y"}})
	want := "a title that is no column\n" +
		"ID     SCOPES  COMMENT\n" +
		"étage  " + wide + "  x\n" +
		"ci     -\n" +
		`a\tb   read    y` + "\n"
	if out.String() != want {
		t.Errorf("got\n%.500s\nwant\n%.500s", &out, want)
	}
}

func TestCheckGivesAnIDThatOnlyStartsLikeAToken(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	store := `{"version": 1, "tokens": {"tkd_production_deploy_bot": {"hash": "{SHA}qUqP5cyxm6YcTAhz05Hph5gvu9M="}}}`
	if err := os.WriteFile(filepath.Join(dir, "token.shadow"), []byte(store), 0o600); err != nil {
		t.Fatal(err)
	}
	out := succeed(t, tokendIn(dir, "", "check", "--json"))
	if !strings.Contains(out, `"id": "tkd_production_deploy_bot"`) || !strings.Contains(out, "--grace 7d tkd_production_deploy_bot") {
		t.Errorf("got %s", out)
	}
}
