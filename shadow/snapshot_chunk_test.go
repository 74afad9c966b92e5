package shadow_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/tokend/tokend/shadow"
)

// A pool is a few secrets that random entries draw from, so that they often share one.
type pool struct {
	generated, foreign [][]byte
	members            []string // their "key" and "hash"
}

func newPool(t testing.TB) (p pool) {
	for i := range 12 {
		secret, c := newToken(t)
		p.generated = append(p.generated, secret)
		p.members = append(p.members, fmt.Sprintf(`"key": %q, "hash": %q`, c.Key, c.Hash.Text()))
		p.foreign = append(p.foreign, fmt.Appendf(nil, "foreign-token-number-%d", i))
		p.members = append(p.members, fmt.Sprintf(`"hash": "$foreign-sha256$%x"`, sha256.Sum256(p.foreign[i])))
	}
	return p
}

func (p pool) line(t *rapid.T, id string) string {
	secret := rapid.SampledFrom(append([]string{expand(`"hash": "SHA1"`)}, p.members...))
	value := expand(`"hash": "SHA1"`)
	if rapid.IntRange(0, 3).Draw(t, "kind") == 0 {
		value = secret.Draw(t, "secret")
	}
	value += expand(rapid.SampledFrom([]string{
		"", "", "", `, "disabled": true`, `, "expires": "FUTURE"`, `, "expires": "PAST"`, `, "typo": 1`, `, "meta": {"a\"": ["}", ",\n"]}`,
		`, "comment": "` + strings.Repeat("long ", 200) + `"`,
	}).Draw(t, "field"))
	if until := rapid.SampledFrom([]string{"", "", "", "PAST", "FUTURE"}).Draw(t, "until"); until != "" {
		value += `, "previous": [{` + secret.Draw(t, "earlier") + `, "until": "` + expand(until) + `"}]`
	}
	return fmt.Sprintf("    %q: {%s},\n", id, value)
}

func layOut(lines []string) []byte {
	return []byte("{\n  \"version\": 1,\n  \"tokens\": {\n" + strings.TrimSuffix(strings.Join(lines, ""), ",\n") + "\n  }\n}\n")
}

// editLines makes an edit that tokend or a careless person might.
func (p pool) editLines(t *rapid.T, lines []string) []string {
	at := rapid.IntRange(0, len(lines)).Draw(t, "line")
	switch rapid.SampledFrom([]string{"put", "put", "put", "delete", "delete many", "copy", "swap", "escape", "sort"}).Draw(t, "edit") {
	case "put":
		id := fmt.Sprintf("id%03d", rapid.IntRange(0, 200).Draw(t, "id"))
		i, found := slices.BinarySearchFunc(lines, id, func(line, id string) int { return strings.Compare(line[5:10], id) })
		if found {
			lines = slices.Delete(lines, i, i+1)
		}
		return slices.Insert(lines, i, p.line(t, id))
	case "delete":
		return slices.Delete(lines, at, min(at+1, len(lines)))
	case "delete many":
		return slices.Delete(lines, at, min(at+9, len(lines)))
	case "copy":
		return slices.Insert(lines, rapid.IntRange(at, min(at+2, len(lines))).Draw(t, "to"), lines[at:min(at+1, len(lines))]...)
	case "swap":
		slices.Reverse(lines[at:min(at+2, len(lines))])
	case "escape":
		if at < len(lines) {
			lines[at] = strings.Replace(lines[at], `"id`, `"\u0069d`, 1)
		}
	case "sort":
		for i := range lines {
			lines[i] = strings.Replace(lines[i], `"\u0069d`, `"id`, 1)
		}
		slices.Sort(lines)
		return slices.CompactFunc(lines, func(a, b string) bool { return a[:10] == b[:10] })
	}
	return lines
}

// editBytes damages a file or lays it out anew. Half of its edits fall where a line ends, as chunks do.
func editBytes(t *rapid.T, data []byte) []byte {
	at := rapid.IntRange(0, len(data)).Draw(t, "offset")
	if rapid.Bool().Draw(t, "at a line's end") {
		at = min(max(at+bytes.IndexByte(data[at:], '\n')+rapid.IntRange(-1, 1).Draw(t, "shift"), 0), len(data))
	}
	switch rapid.SampledFrom([]string{"insert", "insert", "space", "remove", "truncate", "indent", "CRLF", "mark", "mirror"}).Draw(t, "damage") {
	case "insert":
		text := rapid.SampledFrom([]string{" ", "\n", "\r", ",", `"`, "{", "}", "[", `\`, "\xff", "0", `"x": 1, `, `"id100": {},`, "},\n    \"z\": {"})
		return slices.Insert(data, at, []byte(text.Draw(t, "text"))...)
	case "space":
		space := rapid.SampledFrom([]string{"", "  ", "\t", "\r", "\n", "\n    "}).Draw(t, "space")
		return slices.Concat(data[:at], bytes.Replace(data[at:], []byte(`"hash": `), []byte(`"hash":`+space), 1))
	case "remove":
		return slices.Delete(data, at, min(at+rapid.IntRange(1, 80).Draw(t, "length"), len(data)))
	case "truncate":
		return data[:at]
	case "indent":
		if out := new(bytes.Buffer); json.Indent(out, data, "", "  ") == nil {
			return out.Bytes()
		}
	case "CRLF":
		return slices.Concat(data[:at], bytes.ReplaceAll(data[at:], []byte("\n"), []byte("\r\n")))
	case "mark":
		return append([]byte("\ufeff"), data...)
	case "mirror":
		return bytes.Replace(data, []byte("1,\n"), fmt.Appendf(nil, "2,\n  \"fleet\": {\"id\": \"f\", \"sequence\": %d, \"nonce\": \"n\", \"lease\": \"0s\"},\n", at), 1)
	}
	return data
}

// describe returns all that a snapshot says about each id.
func describe(s *shadow.Snapshot, now time.Time) map[string]string {
	all := make(map[string]string)
	for e := range s.All() {
		all[e.ID()] = fmt.Sprint(e.JSON(), e.Fault(now), s.ByID(e.ID()) == e)
	}
	return all
}

// wantConsistent checks a snapshot's indexes and summaries against a plain walk over its entries.
func (p pool) wantConsistent(t *rapid.T, s *shadow.Snapshot, now time.Time) {
	const span = 290 * 365 * 24 * time.Hour
	at := now.AddDate(800, 0, 0) // within the span before FUTURE
	var locked, expiring int
	holders := make(map[shadow.Hash][]*shadow.Entry)
	for e := range s.All() {
		if e.Fault(at) != nil {
			locked++
		} else if !e.Disabled() && !e.Expired(at) && e.Expired(at.Add(span)) {
			expiring++
		}
		token := e.Token()
		for _, c := range append(token.Previous, token.Current) {
			if (c.Key != "" || c.Hash.Foreign()) && !slices.Contains(holders[c.Hash], e) {
				holders[c.Hash] = append(holders[c.Hash], e)
			}
		}
	}
	if gotLocked, gotExpiring := s.Census(at, span); gotLocked != locked || gotExpiring != expiring {
		t.Fatalf("the census is %d locked and %d expiring, want %d and %d", gotLocked, gotExpiring, locked, expiring)
	}
	for _, secret := range slices.Concat(p.generated, p.foreign) {
		c, err := shadow.NewSHA256Credential(secret)
		find := s.ByToken
		if err != nil {
			c, _ = shadow.NewForeignCredential(secret)
			find = s.ByForeignToken
		}
		// Damage can leave a hash under another KEY, which then does not list this secret.
		listing := slices.DeleteFunc(holders[c.Hash], func(e *shadow.Entry) bool {
			return !slices.ContainsFunc(append(e.Token().Previous, e.Token().Current), func(o shadow.Credential) bool { return o.Key == c.Key && o.Hash == c.Hash })
		})
		if got := s.BySecret(secret); !slices.Equal(got, listing) {
			t.Fatalf("a secret is found in %v, want %v", got, listing)
		}
		e, found, ok := find(secret, now)
		want := len(listing) == 1
		if want {
			live, isLive := listing[0].Credential(c.Key, now)
			want = isLive && live.Hash == c.Hash
		}
		if (ok && found.Hash == c.Hash) != want || want && e != listing[0] {
			t.Fatalf("a secret that %v list finds %v, %v", listing, e, ok)
		}
	}
}

func TestIncrementalReloadEqualsAFullParse(t *testing.T) {
	shadow.SetChunkSize(t, 400) // about four lines, so that most edits are near a chunk's end
	p, path, now := newPool(t), saved(t, noTokens), time.Now()
	var reused, bad int
	rapid.Check(t, func(t *rapid.T) {
		var lines []string
		for i := range 60 {
			lines = append(lines, p.line(t, fmt.Sprintf("id%03d", 3*i+10)))
		}
		editor, last := shadow.NewEditor(path), new(shadow.Snapshot)
		for range 20 {
			edited := p.editLines(t, slices.Clone(lines))
			data := layOut(edited)
			if rapid.IntRange(0, 2).Draw(t, "damaged") == 0 {
				data = editBytes(t, data)
			}
			if err := os.WriteFile(path, data, 0o640); err != nil {
				t.Fatal(err)
			}
			got, err := editor.Read()
			want, wantErr := shadow.ParseInFull(data)
			if wantErr != nil {
				if bad++; err == nil || err.Error() != path+": "+wantErr.Error() {
					t.Fatalf("got the error %v, want %v, for\n%s", err, wantErr, data)
				}
				continue
			} else if err != nil {
				t.Fatalf("%v, for\n%s", err, data)
			}

			gotMirror, _ := got.Mirror()
			wantMirror, _ := want.Mirror()
			before, after := describe(last, now), describe(got, now)
			if !maps.Equal(after, describe(want, now)) || got.Len() != want.Len() || got.Digest() != want.Digest() ||
				got.EntriesDigest() != want.EntriesDigest() || gotMirror != wantMirror || got.Proxmox() != want.Proxmox() {
				t.Fatalf("the reload differs from a full parse of\n%s", data)
			}
			p.wantConsistent(t, got, now)
			for _, c := range shadow.Changes(last, got) {
				if c.Old != last.ByID(c.ID) || c.New != got.ByID(c.ID) {
					t.Fatalf("the change of %s has other entries than the snapshots", c.ID)
				}
				delete(before, c.ID)
				delete(after, c.ID)
			}
			// A conflict that lasts may name another entry than it did.
			if !maps.EqualFunc(before, after, func(a, b string) bool {
				return a == b || strings.Contains(a, "shares") && strings.Contains(b, "shares")
			}) {
				t.Fatalf("a change is not listed, in\n%s", data)
			}
			if all, fresh := got.Chunks(last); fresh < all {
				reused++
			}
			lines, last = edited, got
		}
	})
	if !t.Failed() && (reused < 100 || bad < 100) {
		t.Errorf("only %d reloads reused a chunk, and %d files were bad", reused, bad)
	}
}

func TestEditsParseLittleAndLeaveNoCrumbs(t *testing.T) {
	const tokens = 3000
	path := largeStore(t, tokens)
	editor, reader := shadow.NewEditor(path), shadow.NewEditor(path)
	last, err := reader.Read()
	must(t, err)
	initial, _ := last.Chunks(last)
	for i := range 90 {
		_, c := newToken(t)
		id := []string{fmt.Sprint("a", 999-i), fmt.Sprint("token-", i*31, "+"), fmt.Sprint("z", 100+i)}[i%3]
		must(t, editor.Edit(t.Context(), putting(shadow.Token{ID: id, Current: c})))
		next, err := reader.Read()
		must(t, err)
		if all, fresh := next.Chunks(last); fresh > 3 || all > initial+3 || initial < 20 {
			t.Fatalf("edit %d parsed %d of %d chunks, which began as %d", i, fresh, all, initial)
		}
		last = next
	}
	if again, err := reader.Read(); err != nil || again != last || last.Len() != tokens+90 {
		t.Errorf("an unchanged file of %d entries gave a new snapshot, or %v", last.Len(), err)
	}
}

func TestLineLongerThanTheBufferIsComparedToo(t *testing.T) {
	reader := shadow.NewEditor(saved(t, file(`"a": {"hash": "SHA1", "comment": "`+strings.Repeat("x", 1<<20)+`"}`, `"b": `+plain)))
	first, err := reader.Read()
	must(t, err)
	if again, err := reader.Read(); err != nil || again != first || first.Len() != 2 {
		t.Errorf("an unchanged file gave a new snapshot, or %v", err)
	}
}

// Work in the square of the number of secrets would make this test run for many minutes.
func TestEntryWithVeryManySecretsLocksOnlyItselfAndItsTwins(t *testing.T) {
	const secrets = 150_000
	var same, distinct strings.Builder
	for i := range secrets {
		same.WriteString(`{"key": "KEY1"}, `)
		fmt.Fprintf(&distinct, `{"key": "%012d"}, `, i)
	}
	s := parse(t, file(`"a": {"previous": [`+same.String()+`{}]}`, `"b": {"previous": [`+distinct.String()+`{"key": "KEY2"}]}`,
		`"c": {"key": "KEY2", "hash": "SHA256"}`, `"d": `+plain))
	if locked, _ := s.Census(time.Now(), 0); locked != 3 {
		t.Errorf("%d entries are locked, want 3", locked)
	}
	d := s.Draft()
	disabled, err := d.Try(func() error { return errors.Join(d.Delete("a"), d.Delete("b")) })
	if err != nil || !slices.Equal(disabled, []string{"c"}) {
		t.Errorf("deleting them disabled %q, %v", disabled, err)
	}
}
