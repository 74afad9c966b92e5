package manage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/tokend/tokend/shadow"
	token "github.com/tokend/tokend/shadow/secret"
)

// maxWorkers bounds memory on a large machine: one hash may take 256 MiB.
const maxWorkers = 8

// dryRunCost makes the hashes of a dry run, which are thrown away, take no time.
var dryRunCost = shadow.Cost{MemoryKiB: 8, Passes: 1, Threads: 1}

// ImportOptions say how to import.
type ImportOptions struct {
	Scopes []string    // for the ids that are added, in addition to their own
	Cost   shadow.Cost // for plaintext secrets; zero for [shadow.DefaultCost]
	// Overwrite replaces the secrets of ids that exist, and ends their earlier
	// ones. It never enables a token, lifts a limit or adds a scope.
	Overwrite bool
	DryRun    bool // do all but the write
	// Progress, if set, is told of each batch of slow work. The function that it
	// returns is called, from any goroutine, as each of the steps ends.
	Progress func(task string, steps int) (stepDone func())
}

// An ImportResult lists ids by what an import does with them. After a dry run
// it is filled in, but Stored is false.
type ImportResult struct {
	Result
	Added, Overwritten []string // together, they are Changed
	Warnings           []Remark
}

// A ConflictError lists the accounts whose ids are in the store and cannot be replaced.
type ConflictError struct {
	OtherSecret []Remark // Overwrite would replace these
	Locked      []Remark
}

func (e *ConflictError) Error() string {
	return fmt.Sprintf("the store conflicts with %d of the accounts", len(e.OtherSecret)+len(e.Locked))
}

// Import adds another system's accounts: all of them or, if one is refused,
// none. It makes a missing store. Importing them again changes nothing.
func (m *Manager) Import(ctx context.Context, accounts []Account, o ImportOptions) (ImportResult, error) {
	im := importer{ImportOptions: o, accounts: accounts}
	if err := im.prepare(); err != nil {
		return ImportResult{}, err
	}
	run := m.edit
	if o.DryRun {
		run = m.dryRun
	}
	result, err := run(ctx, EditOptions{Create: true, AddOnly: !o.Overwrite}, im.merge)
	if err != nil && !result.Stored {
		return ImportResult{}, err
	}
	im.result.Result = result
	return im.result, err
}

// dryRun is edit on a draft that is thrown away. It takes no lock.
func (m *Manager) dryRun(ctx context.Context, o EditOptions, c change) (Result, error) {
	s, err := m.backend.Read(ctx)
	switch {
	case o.Create && errors.Is(err, fs.ErrNotExist):
		s = new(shadow.Snapshot)
	case err != nil:
		return Result{}, err
	case s.Proxmox():
		return Result{}, shadow.ErrProxmox
	}
	return withHashing(ctx, func() (Result, error) {
		d := s.Draft()
		result, err := c.apply(d)
		if err == nil {
			_, err = d.Snapshot()
		}
		return result, err
	})
}

type importer struct {
	ImportOptions
	accounts []Account
	secrets  []*newSecret // one for each account
	result   ImportResult // of the latest merge
}

// prepare refuses what is wrong whatever the store holds.
func (im *importer) prepare() error {
	if err := (Fields{Scopes: &im.Scopes}).check(nil); err != nil {
		return err
	}
	if im.DryRun {
		im.Cost = dryRunCost
	}
	ids := make(map[string]bool, len(im.accounts))
	owners := make(map[string]*Account) // by the KEY or digest that finds the entry
	for i := range im.accounts {
		a := &im.accounts[i]
		secret, err := a.secret(im.Cost)
		if err != nil {
			return err
		}
		if ids[a.ID] {
			return a.refuse(invalid("id", fmt.Errorf("the id %s is given twice", shadow.Quote(a.ID))))
		}
		key, _ := token.Key(secret.text)
		finder := string(key)
		if secret.credential.Hash.Foreign() {
			finder = secret.credential.Hash.Text()
		}
		if other := owners[finder]; other != nil {
			return a.refuse(invalid("secret", fmt.Errorf("%s has the same token as %s, which would lock both", shadow.Quote(a.ID), shadow.Quote(other.ID))))
		} else if finder != "" {
			owners[finder] = a
		}
		ids[a.ID], im.secrets = true, append(im.secrets, secret)
	}
	// One account's comment may hold the key of another.
	isImported := func(word []byte) bool {
		return slices.ContainsFunc(shadow.ForeignHashes(word), func(h shadow.Hash) bool { return owners[h.Text()] != nil })
	}
	for _, a := range im.accounts {
		for _, p := range publicTexts(a.Token) {
			if p.holdsForeign(isImported) {
				return a.refuse(p.refuse())
			}
		}
	}
	return nil
}

// merge decides on every account. It asks for all comparisons at once, and for
// the hashes only when no conflict is left to make them needless.
func (im *importer) merge(d *shadow.Draft, r *Result) error {
	var (
		conflicts         ConflictError
		toCompare, toHash []needsHashing
		tokens            []shadow.Token
	)
	before, err := d.Snapshot()
	if err != nil {
		return err
	}
	im.result = ImportResult{}
	for i := range im.accounts {
		a, secret := &im.accounts[i], im.secrets[i]
		t, same, err := im.start(d, a, secret)
		if compare, needed := errors.AsType[needsHashing](err); needed {
			toCompare = append(toCompare, compare)
			continue
		}
		switch {
		case err != nil:
			// Whether it was meant to be disabled is unknown, so it cannot be merged.
			conflicts.Locked = append(conflicts.Locked, a.remark("its entry in the store is locked"))
			continue
		case d.Has(a.ID) && !same && !im.Overwrite:
			conflicts.OtherSecret = append(conflicts.OtherSecret, a.remark("the store has this id with another secret"))
			continue
		case !im.decide(a, &t, d.Has(a.ID), same):
			continue
		case !same:
			t.Current, err = secret.hashed()
		}
		if hash, needed := errors.AsType[needsHashing](err); needed {
			toHash = append(toHash, hash)
		}
		if err := checkNoStoredKey(addedTexts(t, tokenOf(before.ByID(a.ID))), before); err != nil {
			return a.refuse(err)
		}
		tokens = append(tokens, t)
	}
	switch {
	case len(toCompare) > 0:
		return im.inParallel("comparing secrets", toCompare)
	case len(conflicts.OtherSecret)+len(conflicts.Locked) > 0:
		return &conflicts
	case len(toHash) > 0:
		return im.inParallel("hashing secrets", toHash)
	}
	for _, t := range tokens {
		if _, err := d.Put(t); err != nil {
			return err
		}
		r.record(t.ID, true)
	}
	r.Unchanged = im.result.Unchanged
	return nil
}

// start returns the stored token for an account, or a new one, and whether it has the account's secret.
func (im *importer) start(d *shadow.Draft, a *Account, secret *newSecret) (t shadow.Token, same bool, err error) {
	if !d.Has(a.ID) {
		t = newToken(a.ID)
		t.Scopes = sortedSet(slices.Concat(im.Scopes, a.Scopes))
		return t, false, nil
	}
	if t, err = d.Get(a.ID); err == nil {
		same, err = secret.is(t.Current)
	}
	return t, same, err
}

// decide merges all but the secret into t, records the outcome, and reports whether t must be stored.
func (im *importer) decide(a *Account, t *shadow.Token, exists, same bool) bool {
	r := &im.result
	warnIf := func(applies bool, reason string) {
		if applies {
			r.Warnings = append(r.Warnings, a.remark(reason))
		}
	}
	warnIf(!subset(im.Scopes, t.Scopes) || !subset(a.Scopes, t.Scopes), "it is in the store already, so it does not get the scopes given")
	warnIf(a.hasOtherLimits(*t), "it is in the store already, and keeps the rate and address ranges that it has there")
	warnIf(!same && a.Foreign && len(a.Plaintext) < SafeForeignLen, "its token is under 32 bytes; a foreign token's fast hash is safe only for random keys")
	stricter := a.restrict(t)
	switch {
	case !exists:
		r.Added = append(r.Added, a.ID)
	case im.Overwrite && (!same || stricter || len(t.Previous) > 0):
		r.Overwritten = append(r.Overwritten, a.ID)
	default:
		r.Unchanged = append(r.Unchanged, a.ID)
		warnIf(stricter, "the source disables it, limits it or ends it sooner than the store does; only overwriting carries that over")
		return false
	}
	t.Previous, t.Comment = nil, cmp.Or(t.Comment, a.Comment)
	return true
}

// inParallel joins the slow steps of many accounts into one.
func (im *importer) inParallel(task string, steps []needsHashing) needsHashing {
	return func(ctx context.Context) error {
		stepDone := func() {}
		if im.Progress != nil {
			stepDone = im.Progress(task, len(steps))
		}
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(min(runtime.GOMAXPROCS(0), maxWorkers))
		for _, step := range steps {
			group.Go(func() error {
				if err := ctx.Err(); err != nil {
					return err
				}
				defer stepDone()
				return step(ctx)
			})
		}
		return group.Wait()
	}
}
