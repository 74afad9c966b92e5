package merge

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/internal/importfile"
	"github.com/tokend/tokend/shadow"
)

var (
	cheap  = shadow.Cost{MemoryKiB: 8, Passes: 1, Threads: 1}
	sooner = time.Date(2090, 1, 1, 0, 0, 0, 0, time.UTC)
	later  = sooner.AddDate(1, 0, 0)
)

func plain(id, secret string) importfile.Account {
	return importfile.Account{Place: importfile.Place{ID: id}, Plaintext: secret}
}

func credential(t testing.TB, secret string) shadow.Credential {
	t.Helper()
	c, err := shadow.NewCredential([]byte(secret), cheap)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

// A store is a file that does not exist until it is written.
type store struct {
	*testing.T
	path string
}

func newStore(t *testing.T) store { return store{t, filepath.Join(t.TempDir(), "token.shadow")} }

func (s store) edit(change func(*shadow.Draft) error) {
	s.Helper()
	if err := shadow.EditOrCreate(s.Context(), s.path, change); err != nil {
		s.Fatal(err)
	}
}

func (s store) put(token shadow.Token) {
	s.Helper()
	s.edit(func(d *shadow.Draft) error { _, err := d.Put(token); return err })
}

func (s store) get(id string) shadow.Token {
	s.Helper()
	snapshot, err := shadow.Read(s.path)
	if err != nil || snapshot.ByID(id) == nil {
		s.Fatalf("%s is not in the store: %v", id, err)
	}
	return snapshot.ByID(id).Token()
}

// untouched returns a check that the file's bytes are still what they are now.
func (s store) untouched() (check func()) {
	before, _ := os.ReadFile(s.path)
	return func() {
		s.Helper()
		if after, _ := os.ReadFile(s.path); !bytes.Equal(before, after) {
			s.Errorf("the store changed from\n%s\nto\n%s", before, after)
		}
	}
}

func (s store) merge(o Options, accounts ...importfile.Account) (Summary, error) {
	o.Cost = cheap
	return Import(s.Context(), s.path, accounts, o)
}

func (s store) expect(want string, o Options, accounts ...importfile.Account) Summary {
	s.Helper()
	summary, err := s.merge(o, accounts...)
	if got := fmt.Sprintf("+%v =%v ~%v", summary.Added, summary.Unchanged, summary.Overwritten); err != nil || got != want {
		s.Fatalf("got %s and error %v, want %s", got, err, want)
	}
	return summary
}

func TestImportingAgainChangesNothing(t *testing.T) {
	s := newStore(t)
	generated := shadow.GenerateToken()
	accounts := []importfile.Account{
		{Place: importfile.Place{ID: "a"}, Hash: credential(t, "one").Hash, Comment: "note", Expires: later, Disabled: true},
		plain("b", "two"), plain("c", string(generated)),
	}
	s.expect("+[a b c] =[] ~[]", Options{Scopes: []string{"read"}}, accounts...)
	if a := s.get("a"); a.Current.Hash != accounts[0].Hash || a.Comment != "note" || !a.Expires.Equal(later) || !a.Disabled || a.Scopes[0] != "read" {
		t.Errorf("got %+v", a)
	}
	if c := s.get("c").Current; !s.get("b").Current.Holds([]byte("two")) || !c.Holds(generated) || c.Key == "" {
		t.Error("a plaintext secret does not verify")
	}

	defer s.untouched()()
	s.expect("+[] =[a b c] ~[]", Options{Scopes: []string{"write"}}, accounts...)
	s.expect("+[] =[a b c] ~[]", Options{Overwrite: true}, accounts...)
}

func TestConflictsStopEverythingBeforeHashing(t *testing.T) {
	s := newStore(t)
	text := fmt.Sprintf(`{"version": 1, "tokens": {"a": {"hash": %q}, "b": {"hash": %[1]q, "disabeld": true}}}`, credential(t, "one").Hash.Text())
	if err := os.WriteFile(s.path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	defer s.untouched()()
	for overwrite, otherSecrets := range map[bool]int{false: 1, true: 0} {
		_, err := s.merge(Options{Overwrite: overwrite, Progress: forbid(t, "hashing secrets")}, plain("new", "x"), plain("a", "other"), plain("b", "one"))
		if c, ok := errors.AsType[*Conflicts](err); !ok || len(c.OtherSecret) != otherSecrets || len(c.Locked) != 1 {
			t.Errorf("overwrite %v: got %#v", overwrite, err)
		}
	}
}

func TestOverwriteKeepsTheStricterSide(t *testing.T) {
	for _, c := range []struct {
		storeOff, sourceOff           bool
		storeEnds, sourceEnds, expect time.Time
	}{
		{storeOff: true, storeEnds: sooner, sourceEnds: later, expect: sooner},
		{sourceOff: true, storeEnds: later, sourceEnds: sooner, expect: sooner},
		{storeEnds: later, expect: later},
		{sourceEnds: later, expect: later},
		{},
	} {
		s := newStore(t)
		earlier := credential(t, string(shadow.GenerateToken()))
		earlier.Until = later
		s.put(shadow.Token{
			ID: "a", Current: credential(t, "old"), Previous: []shadow.Credential{earlier}, Scopes: []string{"read"},
			Comment: "ours", Meta: []byte(`{"k": 1}`), Disabled: c.storeOff, Expires: c.storeEnds,
		})
		account := plain("a", "new")
		account.Comment, account.Disabled, account.Expires = "theirs", c.sourceOff, c.sourceEnds
		s.expect("+[] =[] ~[a]", Options{Overwrite: true, Scopes: []string{"admin"}}, account)

		got := s.get("a")
		if !got.Current.Holds([]byte("new")) || got.Previous != nil || !slices.Equal(got.Scopes, []string{"read"}) || got.Comment != "ours" ||
			got.Meta == nil || got.Disabled != (c.storeOff || c.sourceOff) || !got.Expires.Equal(c.expect) {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

func TestStricterSourceWithTheSameSecret(t *testing.T) {
	disabled, ending := plain("a", "one"), plain("a", "one")
	disabled.Disabled, ending.Expires = true, sooner
	for _, account := range []importfile.Account{disabled, ending} {
		s := newStore(t)
		kept := credential(t, "one")
		s.put(shadow.Token{ID: "a", Current: kept})
		check := s.untouched()
		if summary := s.expect("+[] =[a] ~[]", Options{}, account); len(summary.Warnings) != 1 {
			t.Error("the difference goes unreported")
		}
		check()
		s.expect("+[] =[] ~[a]", Options{Overwrite: true}, account)
		if got := s.get("a"); got.Current.Hash != kept.Hash || got.Disabled != account.Disabled || !got.Expires.Equal(account.Expires) {
			t.Errorf("got %+v", got)
		}
	}
}

func TestDryRunHashesAndWritesNothing(t *testing.T) {
	s := newStore(t)
	s.expect("+[a] =[] ~[]", Options{DryRun: true, Progress: forbid(t, "hashing secrets")}, plain("a", "one"))
	if left, err := os.ReadDir(filepath.Dir(s.path)); err != nil || len(left) > 0 {
		t.Errorf("left %v, error %v", left, err)
	}
}

func forbid(t *testing.T, forbidden string) func(string, int) func() {
	return func(task string, _ int) func() {
		if task == forbidden {
			t.Errorf("%s, which is needless", task)
		}
		return func() {}
	}
}

// during runs edit once, when the slow task begins. Were the writers' lock
// held then, the edit would time out.
func during(task string, edit func()) Options {
	return Options{Progress: func(begun string, _ int) func() {
		if begun == task {
			task = ""
			edit()
		}
		return func() {}
	}}
}

func TestOtherWritersDuringSlowWork(t *testing.T) {
	t.Run("the same secret is added", func(t *testing.T) {
		s := newStore(t)
		s.expect("+[] =[a] ~[]", during("hashing secrets", func() { s.put(shadow.Token{ID: "a", Current: credential(t, "one")}) }), plain("a", "one"))
	})
	t.Run("a matching secret is replaced", func(t *testing.T) {
		s := newStore(t)
		s.put(shadow.Token{ID: "a", Current: credential(t, "one")})
		_, err := s.merge(during("comparing secrets", func() { s.put(shadow.Token{ID: "a", Current: credential(t, "two")}) }), plain("a", "one"))
		if _, ok := errors.AsType[*Conflicts](err); !ok || !s.get("a").Current.Holds([]byte("two")) {
			t.Errorf("got %v, want a conflict", err)
		}
	})
	t.Run("a matching secret is deleted", func(t *testing.T) {
		s := newStore(t)
		s.put(shadow.Token{ID: "a", Current: credential(t, "one")})
		s.expect("+[a] =[] ~[]", during("comparing secrets", func() { s.edit(func(d *shadow.Draft) error { return d.Delete("a") }) }), plain("a", "one"))
		if !s.get("a").Current.Holds([]byte("one")) {
			t.Error("the secret does not verify")
		}
	})
	t.Run("a token is disabled", func(t *testing.T) {
		s := newStore(t)
		token := shadow.Token{ID: "a", Current: credential(t, "one")}
		s.put(token)
		token.Disabled = true
		o := during("hashing secrets", func() { s.put(token) })
		o.Overwrite = true
		if s.expect("+[] =[] ~[a]", o, plain("a", "two")); !s.get("a").Disabled {
			t.Error("the import enabled it again")
		}
	})
}

func TestCancelledImportWritesNothing(t *testing.T) {
	s := newStore(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	o := during("hashing secrets", cancel)
	o.Cost = cheap
	_, err := Import(ctx, s.path, []importfile.Account{plain("a", "one")}, o)
	if _, statErr := os.Stat(s.path); !errors.Is(err, context.Canceled) || !errors.Is(statErr, fs.ErrNotExist) {
		t.Errorf("got %v, and %v for the store", err, statErr)
	}
}

func TestUnreachableStoreFailsBeforeHashing(t *testing.T) {
	s := store{t, filepath.Join(t.TempDir(), "missing", "token.shadow")}
	if _, err := s.merge(Options{Progress: forbid(t, "hashing secrets")}, plain("a", "one")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v", err)
	}
}

// BenchmarkImport reads htpasswd files of 10,000 and of 100,000 hashes, in turn,
// and merges each into a new store. x-10k is how many times as long the larger takes.
func BenchmarkImport(b *testing.B) {
	hash := credential(b, "secret").Hash.Text()
	importOf := func(n int) time.Duration {
		var file []byte
		for i := range n {
			file = fmt.Appendf(file, "%08x:%s\n", uint32(i)*2654435761, hash) // distinct ids, out of order
		}
		path := filepath.Join(b.TempDir(), "token.shadow")
		defer os.Remove(path)
		runtime.GC() // or one size would inherit the other's heap
		start := time.Now()
		source, err := importfile.Htpasswd(file)
		if err != nil {
			b.Fatal(err)
		}
		if summary, err := Import(b.Context(), path, source.Accounts, Options{}); err != nil || len(summary.Added) != n {
			b.Fatalf("added %d, error %v", len(summary.Added), err)
		}
		return time.Since(start)
	}
	var small, large time.Duration
	for b.Loop() {
		small += importOf(10_000)
		large += importOf(100_000)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(1000*small.Seconds()/float64(b.N), "ms/10k")
	b.ReportMetric(1000*large.Seconds()/float64(b.N), "ms/100k")
	b.ReportMetric(large.Seconds()/small.Seconds(), "x-10k")
}
