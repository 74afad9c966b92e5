package shadow_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

const noTokens = "{\n  \"version\": 1,\n  \"tokens\": {}\n}\n"

func putting(tokens ...shadow.Token) func(*shadow.Draft) error {
	return func(d *shadow.Draft) error {
		for _, token := range tokens {
			if _, err := d.Put(token); err != nil {
				return err
			}
		}
		return nil
	}
}

func deleting(id string) func(*shadow.Draft) error {
	return func(d *shadow.Draft) error { return d.Delete(id) }
}

func changing(id string, change func(*shadow.Token)) func(*shadow.Draft) error {
	return func(d *shadow.Draft) error {
		token, err := d.Get(id)
		if err != nil {
			return err
		}
		change(&token)
		return putting(token)(d)
	}
}

func disable(token *shadow.Token) { token.Disabled = true }

func wantIs(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got error %v, want %v", err, want)
	}
}

func TestLockedEntryOutlivesOtherEditsUntilDeleted(t *testing.T) {
	const disabled = `"zz": {"hash": "SHA1", "disabled": true}`
	for _, test := range lockedEntries {
		id := slices.Collect(parse(t, file(test.member)).All())[0].ID()
		want := []string{test.member, disabled}
		if id > "zz" {
			slices.Reverse(want)
		}
		// Spread over lines, so that it has to be laid out anew.
		path := saved(t, file(`"zz": `+plain, strings.Replace(test.member, ": {", ": {\r\n", 1)))

		wantIs(t, shadow.Edit(t.Context(), path, changing(id, disable)), shadow.ErrLocked)
		must(t, shadow.Edit(t.Context(), path, changing("zz", disable)))
		wantContent(t, path, file(want...))
		must(t, shadow.Edit(t.Context(), path, deleting(id)))
		wantContent(t, path, file(disabled))
	}
}

func TestEditThatWouldLockIsRefused(t *testing.T) {
	text := file(`"other": {"key": "KEY1", "hash": "SHA256"}`, `"x": `+plain)
	path, later := saved(t, text), time.Now().Add(time.Hour)
	taken := parse(t, text).ByID("other").Token().Current
	for cause, change := range map[string]func(*shadow.Token){
		"colon":                 func(x *shadow.Token) { x.ID = "a:b" },
		"id must be UTF-8":      func(x *shadow.Token) { x.ID = "\xff" },
		"comment must be UTF-8": func(x *shadow.Token) { x.Comment = "\xff" },
		"a scope can hold only": func(x *shadow.Token) { x.Scopes = []string{"a b"} },
		"must be an object":     func(x *shadow.Token) { x.Meta = []byte("[]") },
		`"meta" is not JSON`:    func(x *shadow.Token) { x.Meta = []byte(`{"hunter2": }`) },
		"nested at most":        func(x *shadow.Token) { x.Meta = []byte(strings.Repeat(`{"":`, 9998) + "0" + strings.Repeat("}", 9998)) },
		"past the year 9999":    func(x *shadow.Token) { x.Expires = later.AddDate(9000, 0, 0) },
		`"hash" is missing`:     func(x *shadow.Token) { x.Current = shadow.Credential{} },
		`needs its "key"`:       func(x *shadow.Token) { x.Current.Hash = taken.Hash },
		"shares a KEY":          func(x *shadow.Token) { x.Current = taken },
		`"until" is missing`:    func(x *shadow.Token) { x.Previous = []shadow.Credential{x.Current} },
		"its live secrets":      func(x *shadow.Token) { x.Rotate(x.Current, time.Now(), later) },
		"more than 4 earlier": func(x *shadow.Token) {
			for range 5 {
				_, next := newToken(t)
				x.Rotate(next, time.Now(), later)
			}
		},
	} {
		err := shadow.Edit(t.Context(), path, changing("x", change))
		wantIs(t, err, shadow.ErrLocked)
		wantError(t, err, cause)
		wantNoFileText(t, err)
		wantContent(t, path, text)
	}
}

func TestEditIsAllOrNothing(t *testing.T) {
	text := file(`"a": ` + plain)
	path := saved(t, text)
	err := shadow.Edit(t.Context(), path, func(d *shadow.Draft) error { return errors.Join(d.Delete("a"), d.Delete("A")) })
	wantIs(t, err, shadow.ErrNoSuchID)
	wantIs(t, shadow.Edit(t.Context(), path, changing("b", disable)), shadow.ErrNoSuchID)
	wantContent(t, path, text)
}

func TestEditOfAnyLayout(t *testing.T) {
	want := parse(t, strings.Replace(content(t, sample), `"disabled": true, `, "", 1))
	for name, text := range layouts(t, content(t, sample)) {
		t.Run(name, func(t *testing.T) {
			path := saved(t, text)
			must(t, shadow.Edit(t.Context(), path, changing("ci", func(ci *shadow.Token) {
				slices.Reverse(ci.Scopes)
				ci.Expires = ci.Expires.UTC()
			})))
			wantContent(t, path, text) // the same meaning is no change

			must(t, shadow.Edit(t.Context(), path, changing("mirror", func(mirror *shadow.Token) { mirror.Disabled = false })))
			wantSameMeaning(t, parse(t, content(t, path)), want)
		})
	}
}

func TestNoEditOverwritesWhatItCannotRead(t *testing.T) {
	texts := []string{expand(proxmox), "null", "{}"}
	for _, test := range badFiles {
		texts = append(texts, test.text)
	}
	for _, text := range texts {
		path := saved(t, text)
		failures := []error{
			shadow.Edit(t.Context(), path, putting()),
			shadow.NewEditor(path).EditOrCreate(t.Context(), putting()),
		}
		if strings.Trim(text, "\ufeff \r\n") != "" {
			_, err := shadow.Init(t.Context(), path)
			failures = append(failures, err)
		}
		if slices.Contains(failures, nil) {
			t.Errorf("%.50q: got %v", text, failures)
		}
		wantContent(t, path, text)
	}
}

func TestInit(t *testing.T) {
	for path, wantWritten := range map[string]bool{
		t.TempDir() + "/missing": true, saved(t, ""): true, saved(t, "\n"): true, saved(t, noTokens): false,
	} {
		if written, err := shadow.Init(t.Context(), path); err != nil || written != wantWritten {
			t.Errorf("got %v, %v; want %v", written, err, wantWritten)
		}
		wantContent(t, path, noTokens)
	}
}

func TestConcurrentCreatesOnAMissingFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "token.shadow")
	wantIs(t, shadow.Edit(t.Context(), path, putting()), fs.ErrNotExist)
	if left, _ := os.ReadDir(filepath.Dir(path)); len(left) > 0 {
		t.Errorf("a failed edit left %v", left)
	}

	var writers sync.WaitGroup
	for i := range 20 {
		_, credential := newToken(t)
		writers.Go(func() {
			wantIs(t, shadow.NewEditor(path).EditOrCreate(t.Context(), putting(shadow.Token{ID: fmt.Sprint(i), Current: credential})), nil)
		})
	}
	writers.Wait()
	if n := parse(t, content(t, path)).Len(); n != 20 {
		t.Errorf("20 writers left %d tokens", n)
	}
}

func TestReplace(t *testing.T) {
	const locked = `"locked": {"hash": "SHA1", "typo": 1}`
	before, after := file(`"a": `+plain, locked), file(`"b": `+plain, locked)
	path := saved(t, before)
	replace := func(text string) error {
		return shadow.Edit(t.Context(), path, func(d *shadow.Draft) error { return d.Replace(parse(t, text)) })
	}
	wantIs(t, replace(file(`"a": {}`, locked)), shadow.ErrLocked)
	wantIs(t, replace("{}"), shadow.ErrProxmox)
	wantContent(t, path, before)

	must(t, replace(after))
	wantContent(t, path, after)
}
