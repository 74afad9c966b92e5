package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestSampleKeysGetTheirVerdictsWithNoID(t *testing.T) {
	dir := t.TempDir()
	for _, want := range []string{"5 added", "5 unchanged"} {
		out, err := tokendIn(dir, "", "import", "testdata/import/keys.csv", "--from", "csv").CombinedOutput()
		if err != nil || !strings.Contains(string(out), want) {
			t.Fatalf("got %v and %s, want %s", err, out, want)
		}
	}
	checkSampleKeys(t, dir)
}

// checkSampleKeys checks the store in dir against keys.json.
func checkSampleKeys(t *testing.T, dir string) {
	t.Helper()
	var keys []struct {
		ID, Token string
		Verdict   string `json:"after_import"`
	}
	data, err := os.ReadFile("testdata/import/keys.json")
	if err == nil {
		err = json.Unmarshal(data, &keys)
	}
	if err != nil || len(keys) == 0 {
		t.Fatalf("keys.json has %d keys: %v", len(keys), err)
	}
	store, err := os.ReadFile(filepath.Join(dir, "token.shadow"))
	if err != nil {
		t.Fatal(err)
	}
	for _, key := range keys {
		want := "refused: " + key.Verdict + "\n"
		if key.Verdict == "accept" {
			want = "accepted: " + key.ID + "\n"
		}
		if out, _ := tokendIn(dir, key.Token, "verify", "--offline").CombinedOutput(); string(out) != want {
			t.Errorf("%s: got %q, want %q", key.ID, out, want)
		}
		if strings.Contains(string(store), key.Token) {
			t.Errorf("the store holds the text of %s's key", key.ID)
		}
	}
}
