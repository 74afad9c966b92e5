package history

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func linesOf(actor string, ids ...string) (text []byte) {
	for _, id := range ids {
		text = (&Line{Time: time.Unix(1e9, 0), Actor: actor, Verb: "delete", ID: id, Ended: []string{"KEY"}}).Append(text)
	}
	return text
}

func fileWith(t *testing.T, text []byte) File {
	f := File{Store: filepath.Join(t.TempDir(), "token.shadow")}
	check(t, os.WriteFile(f.Path(), text, 0o600))
	return f
}

// idsIn has "-" for lost lines, and the number of a damaged one.
func idsIn(f File) string {
	var ids []string
	for l, err := range f.Lines(Filter{}) {
		if damage, ok := errors.AsType[*DamageError](err); ok {
			l.ID = fmt.Sprint("#", damage.Line)
		} else if l.Verb == Lost {
			l.ID = "-" + l.ID
		}
		ids = append(ids, l.ID)
	}
	return strings.Join(ids, " ")
}

func TestATornLastLineIsIgnoredAndThenRemoved(t *testing.T) {
	first, whole := linesOf("root", "a"), linesOf("root", "a", "b")
	for size := len(first); size <= len(whole); size += 1 + min(6, (len(whole)-size)/4) {
		f, want := fileWith(t, whole[:size]), "a"
		if size >= len(whole)-1 { // only the line end is missing
			want = "a b"
		}
		before := idsIn(f)
		check(t, f.Append(linesOf("root", "c")))
		if after := idsIn(f); before != want || after != want+" c" {
			t.Errorf("%d bytes: got %q and then %q", size, before, after)
		}
	}
}

func TestEveryChangedByteIsFound(t *testing.T) {
	start, whole := len(linesOf("root", "a")), linesOf("root", "a", "b", "c")
	f := fileWith(t, nil)
	for i := start; i < 2*start; i++ {
		damaged := bytes.Clone(whole)
		damaged[i] ^= 1
		check(t, os.WriteFile(f.Path(), damaged, 0o600))
		if damage, ok := errors.AsType[*DamageError](NewEnds().Read(f, math.MaxInt64)); !ok || damage.Line != 2 {
			t.Errorf("byte %d: got %v", i, damage)
		}
	}
}

func TestLinesWithOtherEndsAreDamageAndNotOneTornLine(t *testing.T) {
	f := fileWith(t, bytes.ReplaceAll(linesOf("root", "a", "b"), []byte("\n"), []byte("\r")))
	before := idsIn(f)
	check(t, f.Append(linesOf("root", "c")))
	if after := idsIn(f); before != "#1" || after != "#1 c" {
		t.Errorf("got %q and then %q", before, after)
	}
}

func TestWhatAnEditorAddsIsNoDamage(t *testing.T) {
	text := "\ufeff" + strings.ReplaceAll(string(linesOf("root", "a", `b","id":"x`)), "\n", " \r\n\r\n")
	if got := idsIn(fileWith(t, []byte(text))); got != `a b","id":"x` {
		t.Errorf("got %q", got)
	}
}

func TestAppendGoesOnlyToAFileOfItsOwn(t *testing.T) {
	for name, link := range map[string]func(string, string) error{"symlink": os.Symlink, "hard link": os.Link} {
		other := fileWith(t, nil)
		f := File{Store: other.Store + "2"}
		check(t, link(other.Path(), f.Path()))
		if err := f.Append(linesOf("root", "a")); err == nil || idsIn(other) != "" {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestTheStoresOwnerOwnsItsHistory(t *testing.T) {
	f := File{Store: filepath.Join(t.TempDir(), "token.shadow")}
	check(t, os.WriteFile(f.Store, nil, 0o640))
	if os.Chown(f.Store, 12345, -1) != nil {
		t.Skip("this needs root")
	}
	check(t, f.Append(linesOf("root", "a")))
	var st syscall.Stat_t
	if check(t, syscall.Stat(f.Path(), &st)); st.Uid != 12345 || st.Mode&0o777 != 0o600 {
		t.Errorf("got uid %d and mode %o", st.Uid, st.Mode)
	}
}

func TestAReaderFollowsAppendsAndStartsAgainAfterATrim(t *testing.T) {
	f := fileWith(t, linesOf("root", "a", "b"))
	var seen []string
	r := Reader{Start: func() { seen = nil }, Visit: func(_ int, t Text) { seen = append(seen, t.Decode().ID) }}
	line := int64(len(linesOf("root", "a")))
	if err := r.Read(f, line); err != ErrFarBehind {
		t.Errorf("got %v", err)
	}
	check(t, r.Read(f, 2*line))
	check(t, f.Append(linesOf("root", "c")))
	check(t, r.Read(f, line))
	f.Cap = 3 * line
	check(t, f.Trim())
	check(t, f.Append(linesOf("root", "d", "e")))
	if check(t, r.Read(f, math.MaxInt64)); fmt.Sprint(seen) != "[ b c d e]" {
		t.Errorf("got %q", seen)
	}
}

func TestExcess(t *testing.T) {
	for _, c := range []struct{ sizes, want map[string]int64 }{
		{map[string]int64{`"a"`: 60, `"b"`: 40}, map[string]int64{}},
		{map[string]int64{`"a"`: 200, `"b"`: 10, `"issuer c"`: 10}, map[string]int64{`"a"`: 120}},
		{map[string]int64{`"a"`: 50, `"issuer b"`: 45, `"issuer c"`: 45}, map[string]int64{`"issuer b"`: 20, `"issuer c"`: 20}},
	} {
		if got := Excess(c.sizes, 100); !maps.Equal(got, c.want) {
			t.Errorf("%v: got %v", c.sizes, got)
		}
	}
}

func TestTrimKeepsDamageAndLosesNoLineThatIsAddedMeanwhile(t *testing.T) {
	f := fileWith(t, []byte("damage\n"))
	f.Cap = 64 << 10
	var writers sync.WaitGroup
	for range 2 {
		writers.Go(func() {
			for range 20 {
				if err := errors.Join(f.Append(bytes.Repeat(linesOf("issuer busy", "x"), 200)), f.Trim()); err != nil {
					t.Error(err)
				}
			}
		})
	}
	for range 100 {
		check(t, f.Append(linesOf("root", "kept")))
	}
	writers.Wait()
	if got := idsIn(f); !strings.HasPrefix(got, "- #2 ") || strings.Count(got, "kept") != 100 || strings.Count(got, "x") > 1000 {
		t.Errorf("got %q", got)
	}
}

func TestACopyThatWasCutShortRepeatsNoLine(t *testing.T) {
	f := fileWith(t, nil)
	start := func(want uint64) *Copy {
		c, err := f.StartCopy("fleet", false)
		if check(t, err); c.Sequence != want {
			t.Fatalf("the copy is at %d, want %d", c.Sequence, want)
		}
		return c
	}
	one, other := start(0), start(0)
	check(t, one.Finish(linesOf("root", "a"), 1))
	if err := other.Finish(linesOf("root", "a"), 1); !errors.Is(err, ErrOvertaken) {
		t.Errorf("got %v", err)
	}
	check(t, f.Append(linesOf("root", "b")))
	check(t, start(1).Finish(AppendLost(linesOf("root", "b", "c"), "d"), 4))
	if start(4); idsIn(f) != "a b c -d" {
		t.Errorf("got %q", idsIn(f))
	}
}
