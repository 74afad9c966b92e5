package verifycache

import (
	"context"
	"crypto/sha256"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/tokend/tokend/shadow"
)

// TestCacheIsInvisible puts random edits, clock moves and requests to verifiers
// whose caches are on, off, tiny and contended, and to one that is asked with
// TryCheck first. All must answer as the model does.
//
// TOKEND_PROOF=long runs it for three minutes from fresh seeds, and
// -rapid.seed=N repeats one batch.
func TestCacheIsInvisible(t *testing.T) {
	p := newProof(t)
	seedFlag := flag.Lookup("rapid.seed").Value
	given := seedFlag.String()
	defer seedFlag.Set(given)
	batch := func(seed string) {
		t.Log("seed", seed)
		if err := seedFlag.Set(seed); err != nil {
			t.Fatal(err)
		}
		rapid.Check(t, p.run)
	}
	switch {
	case given != "0":
		batch(given)
	case os.Getenv("TOKEND_PROOF") == "long":
		for began := time.Now(); time.Since(began) < 3*time.Minute; {
			batch(fmt.Sprint(rand.Uint64()))
		}
	default:
		batch("1")
	}

	t.Log("reached:", p.reached)
	for _, state := range []string{
		"accepted", "invalid", "expired", "disabled", "address", "scope", "unavailable",
		"hit", "eviction", "contended insert", "late insert of a replaced hash",
	} {
		if p.reached[state] == 0 && given == "0" {
			t.Errorf("the proof never reached this state: %s", state)
		}
	}
}

var (
	proofIDs    = []string{"a", "b", "c"}
	proofScopes = [][]string{nil, {"read"}, {"read", "write"}}
)

// A proof is what all runs share. Its secrets are few, so that they meet again
// under other ids and hashes.
type proof struct {
	dir     string
	secrets []string
	hashes  map[string][]string
	reached map[string]int
}

func newProof(t *testing.T) *proof {
	first, second, r := generate(), generate(), &rig{t: t}
	p := &proof{
		dir: t.TempDir(), hashes: make(map[string][]string), reached: make(map[string]int),
		secrets: []string{"hunter2", first, "letmein", forge(first), second, "a chosen secret of over 32 bytes.", generate(), generate()},
	}
	for _, secret := range p.secrets {
		p.hashes[secret] = []string{r.credential(secret).Hash.Text(), r.credential(secret).Hash.Text()}
	}
	digest := fmt.Sprintf("$foreign-sha256$%x", sha256.Sum256([]byte(foreignToken)))
	p.secrets, p.hashes[foreignToken] = slices.Insert(p.secrets, 2, foreignToken), []string{digest, digest}
	return p
}

// A variant is one verifier under test. Each of its hashes calls afterHash
// between the work and the insert.
type variant struct {
	*Verifier
	name      string
	afterHash func()
}

func (v *variant) check(ctx context.Context, r Request) Verdict {
	if v.name == "tried first" {
		if verdict, done := v.Batch(ctx).TryCheck(r); done {
			return verdict
		}
	}
	return v.Check(ctx, r)
}

// A world is one run: a file, a clock, and the verifiers on them.
type world struct {
	*proof
	model
	clock
	path     string
	store    *shadow.Store
	variants []*variant
	asked    []request
}

func (p *proof) run(t *rapid.T) {
	w := &world{proof: p, path: filepath.Join(p.dir, "token.shadow"), clock: clock{start: time.Unix(2e9, 0).UTC()}}
	w.tokens = make(map[string]*modelToken)
	for _, id := range proofIDs[:2] {
		w.setSecret(t, id)
	}
	w.write(t)
	var err error
	if w.store, err = shadow.Open(w.path, shadow.Options{}); err != nil {
		t.Fatal(err)
	}
	defer w.store.Close()
	for name, options := range map[string]Options{"on": {}, "off": {NoCache: true}, "tiny": {CacheSize: 1}, "tried first": {}, "contended": {}} {
		c := &variant{name: name}
		options.GuessRate = -1 // when a caller is told "busy" may differ
		options.OnHash = func(string, time.Duration) { c.afterHash() }
		c.Verifier = newVerifier(w.store, options, w.now, rigCores)
		w.variants = append(w.variants, c)
	}

	t.Repeat(map[string]func(*rapid.T){
		"ask":       func(t *rapid.T) { w.ask(t, w.drawRequest(t), func() {}) },
		"ask again": w.askAgain,
		"ask during an edit": func(t *rapid.T) {
			r := w.drawRequest(t)
			w.ask(t, r, func() {
				for range rapid.IntRange(1, 2).Draw(t, "edits") {
					w.edit(t, r.id)
				}
				w.store.Reload() // the clearing comes first, the insert after
			})
			w.ask(t, r, func() {})
		},
		"edit": func(t *rapid.T) { w.edit(t, "") },
		"move the clock": func(t *rapid.T) {
			w.move(rapid.SampledFrom([]time.Duration{time.Hour, time.Hour - 1, 1, -time.Hour}).Draw(t, "by"))
		},
		"flush": func(*rapid.T) {
			for _, c := range w.variants {
				c.FlushCache()
			}
		},
	})
	for _, c := range w.variants {
		stats := c.Stats()
		p.reached["hit"] += int(stats.Hits)
		p.reached["eviction"] += int(stats.Evictions)
		p.reached["contended insert"] += int(stats.Contended)
	}
}

// drawRequest mostly presents a secret that its id has or had.
func (w *world) drawRequest(t *rapid.T) request {
	r := request{id: rapid.SampledFrom(proofIDs).Draw(t, "id"), scopes: rapid.SampledFrom(proofScopes).Draw(t, "scopes")}
	secrets := append(slices.Clip(w.secrets), mistype(w.secrets[1]))
	if token := w.tokens[r.id]; token != nil && rapid.IntRange(0, 3).Draw(t, "stranger") < 3 {
		secrets = token.liveSecrets(time.Time{})
	}
	r.secret = secrets[rapid.IntRange(0, len(secrets)-1).Draw(t, "secret")]
	if rapid.IntRange(0, 4).Draw(t, "no id") == 4 {
		r.id = ""
	}
	if rapid.Bool().Draw(t, "has address") {
		r.address = netip.MustParseAddr("192.0.2.1")
	}
	w.asked = append(w.asked, r)
	return r
}

func (w *world) askAgain(t *rapid.T) {
	for _, r := range w.asked[max(len(w.asked)-4, 0):] {
		w.ask(t, r, func() {})
	}
}

// ask puts r to every variant. meanwhile runs once each has either answered,
// or hashed and not yet inserted. All must answer as of the moment of asking.
func (w *world) ask(t *rapid.T, r request, meanwhile func()) {
	want, contend := w.verify(r, w.now()), rapid.Bool().Draw(t, "contend")
	ctx := context.Background()
	if w.bad {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Millisecond) // rather than wait for a rewrite
		defer cancel()
	}
	got, resume := make([]answer, len(w.variants)), make(chan struct{})
	var stopped, answered sync.WaitGroup
	for i, c := range w.variants {
		stopped.Add(1)
		stop, unlock := sync.OnceFunc(stopped.Done), func() {}
		c.afterHash = func() {
			stop()
			<-resume
			if contend && c.name == "contended" {
				lock := &c.cache.Load().accepted.mu
				lock.Lock()
				unlock = lock.Unlock
			}
		}
		answered.Go(func() {
			got[i] = answerOf(c.check(ctx, Request{ID: r.id, Secret: []byte(r.secret), Scopes: r.scopes, Address: r.address}))
			unlock()
			stop()
		})
	}
	func() {
		defer answered.Wait() // rapid ends a run by panicking
		defer close(resume)
		stopped.Wait()
		meanwhile()
	}()

	for i, c := range w.variants {
		if got[i] != want {
			t.Fatalf("with the cache %s, %+v gets %+v; the model says %+v", c.name, r, got[i], want)
		}
		if token, cache := w.tokens[r.id], c.cache.Load(); token != nil && cache != nil {
			for _, hashes := range w.hashes {
				for _, hash := range hashes {
					if hash != token.Hash && cache.accepted.load(hashIDOf(r.id, token.Key, hash)) != nil {
						w.reached["late insert of a replaced hash"]++
					}
				}
			}
		}
	}
	w.reached[string(want.reason)]++
}

func (w *world) setSecret(t *rapid.T, id string) {
	if w.tokens[id] == nil {
		w.tokens[id] = new(modelToken)
	}
	token, secret := w.tokens[id], w.secrets[rapid.IntRange(0, len(w.secrets)-1).Draw(t, "new secret")]
	token.text, token.Key, token.Hash = secret, modelKey(secret), w.hashes[secret][rapid.IntRange(0, 1).Draw(t, "salt")]
}

// edit changes one token, or any if id is empty. It does so as an editor might,
// with no care for whether that locks the entry.
func (w *world) edit(t *rapid.T, id string) {
	if id == "" {
		id = rapid.SampledFrom(proofIDs).Draw(t, "edited id")
	}
	kind := rapid.SampledFrom([]string{"secret", "grace", "scopes", "cidrs", "expires", "disable", "delete", "rename", "mistype", "spoil"}).Draw(t, "edit")
	w.bad = kind == "spoil"
	inHours := func() time.Time { return w.now().Add(time.Duration(rapid.IntRange(0, 2).Draw(t, "hours")) * time.Hour) }
	switch token := w.tokens[id]; {
	case token == nil:
		w.setSecret(t, id)
	case kind == "secret":
		w.setSecret(t, id)
		token.Previous, token.Mistyped = nil, false
	case kind == "grace":
		token.Previous = append(token.Previous, modelPrevious{token.Hash, token.Key, inHours(), token.text})
		w.setSecret(t, id)
	case kind == "scopes":
		token.Scopes = rapid.SampledFrom(proofScopes).Draw(t, "new scopes")
	case kind == "cidrs":
		token.CIDRs = rapid.SampledFrom([][]string{{"192.0.2.1/32"}, {"192.0.2.2/32"}, nil}).Draw(t, "new cidrs")
	case kind == "expires":
		token.Expires = inHours()
	case kind == "disable":
		token.Disabled = !token.Disabled
	case kind == "delete":
		delete(w.tokens, id)
	case kind == "rename":
		delete(w.tokens, id)
		w.tokens[rapid.SampledFrom(proofIDs).Draw(t, "new id")] = token
	case kind == "mistype":
		token.Mistyped = !token.Mistyped
	}
	w.write(t)
}

func (w *world) write(t *rapid.T) {
	data, err := w.file()
	if err == nil {
		err = os.WriteFile(w.path+".new", data, 0o600)
	}
	if err == nil {
		err = os.Rename(w.path+".new", w.path)
	}
	if err != nil {
		t.Fatal(err)
	}
}
