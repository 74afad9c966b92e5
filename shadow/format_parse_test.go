package shadow_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

var badFiles = []struct{ text, cause string }{
	{"", "the file is empty"},
	{"\ufeff \r\n", "the file is empty"},
	{"ci:hunter2\n", "line 1, column 1: not valid JSON"},
	{`["hunter2"]`, "line 1, column 1: the file must hold a JSON object"},
	{`"hunter2"`, "must hold a JSON object"},
	{file(`"a": {"hash": hunter2}`), "line 4, column 19: not valid JSON"},
	{file(`"é🔑": {"hash": hunter2}`), "line 4, column 20: not valid JSON"},
	{file(`"hunter2": {}` + "\n" + `"b": {}`), "line 5, column 1: not valid JSON"},
	{file(`"hunter2": {},`), "line 4, column 18: not valid JSON"},
	{file(`// hunter2`), "line 4, column 5: not valid JSON"},
	{file(`7: {}`), "line 4, column 5: not valid JSON"},
	{file(`"a": {"meta": ` + strings.Repeat("[", 10_000) + strings.Repeat("]", 10_000) + `}`), "not valid JSON"},
	{file(`"a": `+plain) + "hunter2", "text follows the end"},
	{file(`"a": `+plain) + file(`"b": `+plain), "line 6, column 2: not valid JSON: text follows the end"},
	{`{"version": 1, "tokens": {"a": {"hash": "hunter2`, "the file ends too early"},
	{file(`"hunter2": `+plain, `"hunter2": `+plain), "line 5, column 5: this id is in the file twice"},
	{file(`"a": `+plain, `"\u0061": null`), "line 5, column 5: this id is in the file twice"},
	{`{"a@pbs!b": "hunter2", "a@pbs!b": "hunter2"}`, "line 1, column 24: this id is in the file twice"},
	{`{"version": 1, "tokens": {}, "hunter2": "x"}`, "line 1, column 30: unknown top-level field"},
	{`{"hunter2": "x", "version": 1, "tokens": {}}`, "line 1, column 2: unknown top-level field"},
	{`{"Version": 1, "Tokens": {}}`, "line 1, column 2: unknown top-level field"},
	{`{"version": 3, "tokens": {}}`, "line 1, column 2: the version is newer than 2"},
	{`{"version": 2, "tokens": {}}`, `"fleet" belongs in a file of version 2`},
	{`{"version": 1, "fleet": {"id": "f", "sequence": 1, "nonce": "n", "lease": "0s"}, "tokens": {}}`, `"fleet" belongs in a file of version 2`},
	{`{"version": 2, "fleet": {"id": "f", "sequence": 1, "nonce": "n"}, "tokens": {}}`, `line 1, column 16: "fleet" must have exactly`},
	{`{"policy": {}, "version": 3}`, "upgrade tokend"},
	{`{"version": 0, "tokens": {}}`, `"version" must be the number 1`},
	{`{"version": "1", "tokens": {}}`, `"version" must be the number 1`},
	{`{"version": null, "tokens": {}}`, `"version" must be the number 1`},
	{`{"version": 1, "version": 1, "tokens": {}}`, `line 1, column 16: "version" is given twice`},
	{`{"version": 1, "tokens": {}, "tokens": {}}`, `"tokens" is given twice`},
	{`{"version": 1, "tokens": null}`, `line 1, column 16: "tokens" must be an object`},
	{`{"version": 1, "tokens": []}`, `"tokens" must be an object`},
	{`{"version": 1}`, `"tokens" is missing`},
	{`{"tokens": {}}`, `"version" is missing`},
}

func TestBadFiles(t *testing.T) {
	for _, test := range badFiles {
		t.Run(test.cause, func(t *testing.T) {
			crlf := strings.ReplaceAll(test.text, "\n", "\r\n")
			for _, text := range []string{test.text, crlf, inUTF16(binary.LittleEndian, strings.TrimPrefix(crlf, "\ufeff"))} {
				path := saved(t, text)
				_, err := shadow.Read(path)
				wantError(t, err, path+": ")
				wantError(t, err, test.cause)
				wantNoFileText(t, err)
			}
		})
	}
}

func TestEveryTruncationIsBad(t *testing.T) {
	text := strings.TrimSpace(content(t, sample))
	for n := range len(text) {
		if _, err := shadow.Parse([]byte(text[:n])); err == nil {
			t.Fatalf("the first %d bytes pass for a whole file", n)
		}
	}
}

func TestUnusableFiles(t *testing.T) {
	for _, test := range []struct {
		cause string
		spoil func(path string) error
	}{
		{"no such file", os.Remove},
		{"world-writable", func(path string) error { return os.Chmod(path, 0o642) }},
		{"permission denied", func(path string) error { return os.Chmod(path, 0) }},
		{"not a regular file", func(path string) error { return errors.Join(os.Remove(path), os.Mkdir(path, 0o700)) }},
		{"not a regular file", func(path string) error { return errors.Join(os.Remove(path), syscall.Mkfifo(path, 0o600)) }},
		{"larger than 512 MiB", func(path string) error { return os.Truncate(path, 512<<20+1) }},
	} {
		t.Run(test.cause, func(t *testing.T) {
			if test.cause == "permission denied" && os.Geteuid() == 0 {
				t.Skip("root can read any file")
			}
			path := saved(t, file(`"a": `+plain))
			store := openUnwatched(t, path, shadow.Options{})
			must(t, test.spoil(path))

			_, readErr := shadow.Read(path)
			_, storeErr := store.Snapshot(t.Context())
			for _, err := range []error{readErr, storeErr, shadow.Edit(t.Context(), path, deleting("a"))} {
				wantError(t, err, path)
				wantError(t, err, test.cause)
			}
		})
	}
}

// layouts returns the same JSON as other tools and editors save it.
func layouts(t testing.TB, text string) map[string]string {
	var compact, indented bytes.Buffer
	var tree map[string]any
	must(t, errors.Join(json.Compact(&compact, []byte(text)), json.Indent(&indented, []byte(text), "", "\t"), json.Unmarshal([]byte(text), &tree)))
	reordered, err := json.Marshal(tree)
	must(t, err)
	crlf := strings.ReplaceAll(indented.String(), "\n", "\r\n")
	return map[string]string{
		"compact":         compact.String(),
		"indented":        indented.String(),
		"reordered":       string(reordered),
		"CRLF":            crlf,
		"padded":          "\n\n " + strings.ReplaceAll(text, "\n", " \t\n\n"),
		"escaped":         strings.NewReplacer("/", `\/`, "é", `\u00e9`, "$", `\u0024`).Replace(text),
		"other times":     strings.NewReplacer("T10:00:00Z", " 15:30:00+05:30", "T11:00:00Z", "t11:00:00.000z").Replace(text),
		"UTF-8 with mark": "\ufeff" + text,
		"UTF-16LE":        inUTF16(binary.LittleEndian, crlf),
		"UTF-16BE":        inUTF16(binary.BigEndian, text),
	}
}

func TestLayoutsReadTheSame(t *testing.T) {
	for _, text := range []string{content(t, sample), expand(proxmox)} {
		for name, variant := range layouts(t, text) {
			t.Run(name, func(t *testing.T) { wantSameMeaning(t, parse(t, variant), parse(t, text)) })
		}
	}
}

func TestProxmoxFile(t *testing.T) {
	for text, entries := range map[string]int{"null": 0, "null\n": 0, "{}": 0, expand(proxmox): 2} {
		if snapshot := parse(t, text); !snapshot.Proxmox() || snapshot.Len() != entries {
			t.Errorf("%s: Proxmox is %v, with %d entries", text, snapshot.Proxmox(), snapshot.Len())
		}
	}

	snapshot := parse(t, expand(`{"good": "SHA1", "text": "hunter2", "null": null, "object": {"hash": "SHA1"}, "keyless": "SHA256"}`))
	for e := range snapshot.All() {
		if c, _ := e.Credential("", time.Now()); c.Holds([]byte("password")) != (e.ID() == "good") {
			t.Errorf("%s: the fault is %v", e.ID(), e.Fault(time.Now()))
		}
	}
}

// FuzzParse checks that parsing allocates at most 1 MiB plus 400 times its
// input, and that what is read can be written back with the same meaning.
func FuzzParse(f *testing.F) {
	for _, text := range layouts(f, content(f, sample)) {
		f.Add([]byte(text))
	}
	for _, test := range badFiles {
		f.Add([]byte(test.text[:min(len(test.text), 1000)]))
	}
	for _, test := range lockedEntries {
		f.Add([]byte(file(test.member)))
	}
	for _, member := range validEntries {
		f.Add([]byte(file(member)))
		f.Add([]byte(file(strings.ReplaceAll(member, ", ", ",\n"))))
	}
	f.Add([]byte(expand(proxmox)))
	f.Fuzz(checkParse)
}

func TestDenseFaultsStayUnderTheCeiling(t *testing.T) {
	for _, item := range []string{"0", "{}", `{"a":0}`} {
		checkParse(t, []byte(file(`"x": {"previous": [`+strings.Repeat(item+",", 20_000)+`0]}`)))
	}
}

func checkParse(t *testing.T, data []byte) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	snapshot, err := shadow.Parse(data)
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 1<<20+400*uint64(len(data)) {
		t.Errorf("%d bytes of input allocated %d", len(data), allocated)
	}
	if err != nil || snapshot.Proxmox() {
		return
	}

	written, err := snapshot.Bytes()
	must(t, err)
	wantSameMeaning(t, parse(t, string(written)), snapshot)
	if lines := bytes.Count(written, []byte("\n")); snapshot.Len() > 0 && lines != snapshot.Len()+5 {
		t.Errorf("%d tokens take %d lines", snapshot.Len(), lines)
	}
	for e := range snapshot.All() {
		if e.Fault(time.Now()) != nil {
			continue
		}
		rewritten, err := shadow.EncodeEntry(e.Token())
		must(t, err)
		must(t, rewritten.Fault(time.Now()))
		if fields := shadow.Differences(rewritten.Token(), e.Token()); fields != nil {
			t.Errorf("an edit of %q would change its %v", e.ID(), fields)
		}
	}
}
