package manage

import (
	"cmp"
	"crypto/sha1"
	"encoding/base64"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

// A model knows every secret in the clear, and learns what an edit did by trying
// them on the store. It never reads the history.
type model struct {
	store
	rand     *rand.Rand
	accounts []Account // one for each secret that was ever given out
	backups  []modelBackup
	tried    map[string]bool // saves hashing

	now     map[string]observed // the store
	last    map[string]observed // each id after its last edit, whether or not the store was lost since
	version map[string]int      // counts an id's edits
	ended   map[int]string      // the verb that ended each account's secret
	retired map[int]bool        // the secret is no longer a current one, but may be in its grace

	// These track the limits of what a history can know.
	reimported    map[string]bool // an import has given the id a secret since another verb last ended a chosen one
	unsaltedEnded map[string]bool // a secret of the id has ended whose hash had no salt
	holder        map[int]string  // the id that first had each secret
	moved         map[int]bool    // another id has had it too
}

type modelBackup struct {
	snapshot *shadow.Snapshot
	version  map[string]int
}

// The zero observed is a deleted id.
type observed struct {
	exists, disabled bool
	unsalted         bool
	limits           string
	scopes           []string
	rate             int
	current          int   // an index of accounts, or -1 for a secret that nobody knows
	live             []int // with those in their grace
}

func (m *model) observe() map[string]observed {
	state := make(map[string]observed)
	for e := range m.snapshot().All() {
		t := e.Token()
		o := observed{exists: true, disabled: t.Disabled, scopes: t.Scopes, rate: t.Rate.Requests, current: -1}
		o.unsalted = t.Current.Hash.Setting() == ""
		o.limits = fmt.Sprint(t.Scopes, t.Rate, t.Expires)
		for i, a := range m.accounts {
			for n, c := range e.Credentials() {
				if (a.Foreign || a.ID == t.ID) && m.holds(c, i) {
					if o.live = append(o.live, i); n == 0 {
						o.current = i
					}
				}
			}
		}
		state[t.ID] = o
	}
	return state
}

func (m *model) holds(c shadow.Credential, account int) bool {
	key := fmt.Sprint(c.Hash.Text(), " ", account)
	if _, tried := m.tried[key]; !tried {
		m.tried[key] = c.Holds([]byte(m.accounts[account].Plaintext))
	}
	return m.tried[key]
}

// learn records what an edit has done.
func (m *model) learn(verb string, changed []string) {
	before := m.now
	m.now = m.observe()
	for _, id := range changed {
		m.last[id] = m.now[id]
		m.version[id]++
		old, next := before[id], m.now[id]
		for _, i := range old.live {
			if m.retired[i] = true; !slices.Contains(next.live, i) {
				m.ended[i] = verb
				m.reimported[id] = m.reimported[id] && m.accounts[i].Foreign
			}
		}
		newSecret := !old.exists || !next.exists || old.current != next.current || old.unsalted != next.unsalted
		m.reimported[id] = m.reimported[id] || verb == "import" && newSecret
		m.unsaltedEnded[id] = m.unsaltedEnded[id] || old.unsalted && newSecret
	}
	for id, o := range m.now {
		delete(m.retired, o.current)
		for _, i := range o.live {
			delete(m.ended, i)
			m.holder[i] = cmp.Or(m.holder[i], id)
			m.moved[i] = m.moved[i] || m.holder[i] != id
		}
	}
}

func (m *model) newSecret(id string) (text []byte, h Hashing) {
	a := Account{Token: shadow.Token{ID: id}, Foreign: true}
	switch m.rand.IntN(3) {
	case 0:
		a.Plaintext, h = string(secret.Generate()), fast
	case 1:
		a.Plaintext, h = fmt.Sprintf("%s%d", apiKey, len(m.accounts)), Hashing{Scheme: Foreign}
	default:
		a.Plaintext, a.Foreign, h = fmt.Sprint("password", len(m.accounts)), false, Hashing{Cost: cheap}
	}
	m.accounts = append(m.accounts, a)
	return []byte(a.Plaintext), h
}

func (m *model) fields() Fields {
	scopes := [][]string{nil, {"read"}, {"read", "write"}}[m.rand.IntN(3)]
	rate := shadow.Rate{Requests: 1 + m.rand.IntN(2), Per: time.Minute}
	return []Fields{{Scopes: &scopes}, {Rate: &rate}, {Rate: &shadow.Rate{}}, {Expires: &sooner}}[m.rand.IntN(4)]
}

// edit makes a random edit, which may well fail.
func (m *model) edit() {
	id, ctx := fmt.Sprint("id", m.rand.IntN(5)), m.Context()
	var r Result
	switch ids := (Selection{IDs: []string{id}}); m.rand.IntN(9) {
	case 0, 1, 2:
		text, h := m.newSecret(id)
		r, _ = m.m.Create(ctx, CreateOptions{ID: id, Secret: text, Hashing: h, Fields: m.fields()})
	case 3, 4:
		text, h := m.newSecret(id)
		grace := time.Duration(m.rand.IntN(2)) * time.Hour
		r, _ = m.m.Rotate(ctx, RotateOptions{ID: id, Secret: text, Hashing: h, Grace: grace})
	case 5:
		r, _ = m.m.Set(ctx, SetOptions{ID: id, Fields: m.fields(), EndGrace: m.rand.IntN(2) == 0})
	case 6:
		r, _ = m.m.Set(ctx, SetOptions{ID: id, Fields: Fields{Disabled: new(m.rand.IntN(2) == 0)}})
	default:
		r, _ = m.m.Delete(ctx, ids)
	}
	m.learn("edit", r.Changed)
}

// importOne imports a secret that was given out before, or a new one.
func (m *model) importOne(checkEnded bool) {
	if len(m.accounts) == 0 || m.rand.IntN(3) == 0 {
		m.newSecret(fmt.Sprint("id", m.rand.IntN(5)))
	}
	i := max(m.rand.IntN(len(m.accounts)), m.rand.IntN(len(m.accounts)))
	a := m.accounts[i]
	if a.Foreign && m.rand.IntN(3) == 0 {
		a.ID = fmt.Sprint("id", m.rand.IntN(5))
	} else if sum := sha1.Sum([]byte(a.Plaintext)); !a.Foreign && m.rand.IntN(2) == 0 { // a hash without a salt
		a.Plaintext, a.Hash = "", must(shadow.ParseHash("{SHA}"+base64.StdEncoding.EncodeToString(sum[:])))
	}
	m.fields().assign(&a.Token)
	o := ImportOptions{Overwrite: m.rand.IntN(2) == 0, Revive: a.Foreign && m.rand.IntN(8) == 0}
	before, endedBy := m.now[a.ID], m.ended[i]
	// Once an import has given an id its secret, the next cannot tell an old chosen one from a new one.
	protected := endedBy != "" && (a.Foreign || !m.reimported[a.ID])
	r, _ := m.merge(o, a)
	m.learn("import", r.Changed)

	after := m.now[a.ID]
	if checkEnded && protected && !o.Revive && slices.Contains(after.live, i) {
		m.Fatalf("an import brought back the secret of %s that %s had ended", a.ID, endedBy)
	}
	if before.exists && (before.disabled && !after.disabled || !subset(after.scopes, before.scopes) ||
		before.rate > 0 && (after.rate == 0 || after.rate > before.rate)) {
		m.Fatalf("an import widened %s from %+v to %+v", a.ID, before, after)
	}
}

// restore restores a random backup, mostly after the store is lost.
func (m *model) restore(complete bool) {
	b := m.backups[m.rand.IntN(len(m.backups))]
	if m.rand.IntN(4) > 0 {
		if err := os.Remove(m.path); err != nil {
			m.Fatal(err)
		}
		m.now = nil
	}
	r, err := m.m.Restore(m.Context(), b.snapshot, RestoreOptions{})
	if err != nil {
		m.Fatal(err)
	}
	after := m.observe()
	for id, got := range after {
		want := m.last[id]
		if before, was := m.now[id]; was {
			if fmt.Sprint(before) != fmt.Sprint(got) {
				m.Fatalf("a restore changed %s from %+v to %+v", id, before, got)
			}
			continue
		}
		if !got.disabled && (!want.exists || want.disabled || got.limits != want.limits) || complete && !want.exists {
			m.Fatalf("%s came back as %+v, and was last %+v", id, got, want)
		}
		revived := m.retired[got.current] || slices.ContainsFunc(got.live, func(i int) bool { return m.ended[i] != "" })
		if revived && (complete || !got.disabled) {
			m.Fatalf("%s came back with a secret that had ended: %+v", id, got)
		}
	}
	for e := range b.snapshot.All() {
		id := e.ID()
		leftAlone := b.version[id] == m.version[id]
		if complete && leftAlone && fmt.Sprint(after[id]) != fmt.Sprint(m.last[id]) && !m.excused(id) {
			m.Fatalf("%s was left alone as %+v, and came back as %+v: %+v", id, m.last[id], after[id], r)
		}
	}
	m.learn("restore", r.Changed)
}

// excused reports whether an entry that was left alone may come back otherwise. A
// hash without a salt cannot be told from an earlier one of its id. And while the
// entry was lost, its secret may have been imported under another id.
func (m *model) excused(id string) bool {
	last := m.last[id]
	return last.unsalted && m.unsaltedEnded[id] ||
		slices.ContainsFunc(last.live, func(i int) bool { return m.moved[i] })
}

var seeds = flag.Uint64("seeds", 12, "how many random runs to check against the model")

func TestRandomEditsBackupsRestoresAndImports(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			m := &model{
				store: newStore(t), rand: rand.New(rand.NewPCG(seed, 0)),
				last: map[string]observed{}, version: map[string]int{},
				ended: map[int]string{}, retired: map[int]bool{}, tried: map[string]bool{},
				reimported: map[string]bool{}, unsaltedEnded: map[string]bool{},
				moved: map[int]bool{}, holder: map[int]string{},
			}
			// A history that has lost lines may forget an end, but must still let nothing back in enabled.
			complete := seed%4 != 0
			if !complete {
				m.backend.Backend = file{shadow.NewEditor(m.path), History{Store: m.path, Cap: 4 << 10}}
			}
			m.learn("create", m.create("first", Fields{}).Changed)
			for range 100 {
				t.Setenv("SUDO_USER", []string{"quiet", "busy", "busy", "busy"}[m.rand.IntN(4)])
				switch n := m.rand.IntN(20); {
				case n < 11:
					m.edit()
				case n < 15:
					m.importOne(complete)
				case n < 18 || len(m.backups) == 0:
					m.backups = append(m.backups, modelBackup{m.snapshot(), maps.Clone(m.version)})
				default:
					m.restore(complete)
				}
			}
		})
	}
}
