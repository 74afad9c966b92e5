package admin_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

var firstSeed = flag.Uint64("seed", 1, "the first seed of TestIssuerStaysWithinReach")

// hidden is in the comment of every entry that is out of reach, and in no request.
const hidden = "out-of-reach"

// The ids of entries that are out of reach from the start, and of some that requests create.
var (
	guardedIDs = []string{
		issuerID, "cust-strong", "cust-issuer", "cust-locked", "cust-twin-a", "cust-twin-b", "root", "other-1", "cust", "Cust-1",
		"other-owner", "cust-lent", "cust-locked-owner",
	}
	freeIDs = []string{"cust-1", "cust-2", "cust-3", "cust-4", "cust-a/rotate", "cust-../root", "cust-%2F", "cust-é"}
	// Tokens that are out of reach name the first two, of which only cust-shared exists.
	ownerIDs = []string{"cust-shared", "cust-vacant", "cust-acme", "cust-acme", "cust-beta", "cust-1"}
)

const trialMax = 10

// TestIssuerStaysWithinReach sends random requests as one issuer, while an
// operator edits too. It decides what is within reach from the file's JSON alone.
func TestIssuerStaysWithinReach(t *testing.T) {
	seeds, steps := uint64(3), 400
	if os.Getenv("TOKEND_PROOF") == "long" {
		seeds, steps = 50, 2000
	}
	for seed := *firstSeed; seed < *firstSeed+seeds; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			tr := newTrial(t, seed)
			for _, id := range guardedIDs {
				tr.checkHidden(id)
			}
			for kind := range overtakingEdits {
				tr.checkOvertaken(kind)
			}
			for range steps {
				switch tr.random.IntN(40) {
				case 0:
					tr.checkHidden(pick(tr.random, guardedIDs...))
				case 1:
					tr.checkOvertaken(tr.random.IntN(len(overtakingEdits)))
				case 2, 3:
					tr.operatorEdits()
				case 4:
					tr.checkUsage()
				case 5, 6, 7, 8, 9, 10:
					tr.checkKeyed()
				default:
					tr.check(tr.randomRequest())
				}
			}
			tr.checkUsage()
			for _, status := range []int{200, 201, 204, 400, 401, 403, 404, 409, 422} {
				if tr.statuses[status] == 0 {
					t.Errorf("no request got %d: %v", status, tr.statuses)
				}
			}
		})
	}
}

type trial struct {
	*fixture
	random   *rand.Rand
	secrets  map[string]bool // all that the issuer has obtained
	created  []string        // ids, in the order of creation, so that a seed picks the same again
	statuses map[int]int

	keyed   map[string]keyedRequest // by Idempotency-Key, once it has succeeded
	uses    map[[2]string]int       // by the ids of token and owner
	inReach map[string]bool         // whether each token is in reach, or was when it was last in the store
}

func newTrial(t *testing.T, seed uint64) *trial {
	tr := &trial{
		fixture: newFixture(t), random: rand.New(rand.NewPCG(seed, 0)), secrets: map[string]bool{}, statuses: map[int]int{},
		keyed: map[string]keyedRequest{}, uses: map[[2]string]int{}, inReach: map[string]bool{},
	}
	entry := func(c shadow.Credential, rest string) json.RawMessage {
		return fmt.Appendf(nil, `{"key":%q,"hash":%q,"comment":%q%s}`, c.Key, c.Hash.Text(), hidden, rest)
	}
	fresh := func(rest string) json.RawMessage {
		_, c := newSecret(t)
		return entry(c, rest)
	}
	_, shared := newSecret(t)
	text, err := json.Marshal(storeFile{1, map[string]json.RawMessage{
		"cust-strong":       fresh(`,"scopes":["admin","read"],"owner":"cust-shared"`),
		"cust-shared":       json.RawMessage(`{"kind":"owner","quota":"5/d"}`),
		"other-owner":       json.RawMessage(`{"kind":"owner","comment":"` + hidden + `"}`),
		"cust-locked-owner": json.RawMessage(`{"kind":"owner","colour":"` + hidden + `"}`),
		"cust-lent":         fresh(`,"owner":"other-owner"`),
		"cust-issuer":       fresh(`,"issues":{"prefix":"cust-","scopes":["admin"]}`),
		"cust-locked":       fresh(`,"colour":"red"`),
		"cust-twin-a":       entry(shared, ""),
		"cust-twin-b":       entry(shared, `,"scopes":["admin"]`),
		"root":              fresh(`,"scopes":["admin"]`),
		"other-1":           fresh(`,"scopes":["read"],"owner":"cust-vacant"`),
		"cust":              fresh(""),
		"Cust-1":            fresh(""),
	}})
	must(t, err)
	must(t, os.WriteFile(tr.file, text, 0o600))
	tr.restoreIssuer()
	return tr
}

func (tr *trial) restoreIssuer() {
	issues := shopIssuer()
	issues.Max = trialMax
	tr.token = tr.add(shadow.Token{ID: issuerID, Comment: hidden, Issues: issues})
}

type storeFile struct {
	Version int                        `json:"version"`
	Tokens  map[string]json.RawMessage `json:"tokens"`
}

// A storedEntry is an entry's JSON, and the fields that decide who reaches it.
type storedEntry struct{ text, kind, owner string }

// entries returns the entries, split by whether the issuer should reach them.
func (tr *trial) entries() (inside, outside map[string]storedEntry) {
	var file storeFile
	must(tr.t, json.Unmarshal([]byte(tr.stored()), &file))
	inside, outside = map[string]storedEntry{}, map[string]storedEntry{}
	for id, text := range file.Tokens {
		var e struct {
			Kind, Owner    string
			Scopes         []string
			Issues, Colour json.RawMessage
		}
		must(tr.t, json.Unmarshal(text, &e))
		locked := e.Colour != nil || id == "cust-twin-a"
		reached := strings.HasPrefix(id, "cust-") && allowed(e.Scopes) && allowedOwner(e.Owner) && e.Issues == nil && !locked
		if reached {
			inside[id] = storedEntry{string(text), e.Kind, e.Owner}
		} else {
			outside[id] = storedEntry{string(text), e.Kind, e.Owner}
		}
		if e.Kind == "" {
			tr.inReach[id] = reached
		}
	}
	return inside, outside
}

func allowedOwner(id string) bool { return id == "" || strings.HasPrefix(id, "cust-") }

func allowed(scopes []string) bool {
	return !slices.ContainsFunc(scopes, func(scope string) bool { return scope != "read" && scope != "write" })
}

// check makes a request, and holds the reply and the store to the issuer's limits.
func (tr *trial) check(line, body string, headers ...string) response {
	tr.t.Helper()
	insideBefore, outsideBefore := tr.entries()
	r := tr.call(line, body, headers...)
	inside, outside := tr.entries()
	tr.statuses[r.status]++
	fail := func(what string) { tr.t.Fatalf("%s %s: %s; the reply is %d %s", line, body, what, r.status, r.body) }

	switch {
	case !maps.Equal(outside, outsideBefore):
		fail("it changed what is out of reach")
	case r.status >= 500:
		fail("the server failed")
	case r.status >= 400 && !maps.Equal(inside, insideBefore):
		fail("a refusal changed the store")
	case len(inside) > max(len(insideBefore), trialMax):
		fail("it went past max")
	case strings.Contains(r.body, hidden):
		fail("it shows an entry that is out of reach")
	}
	for id, e := range outside {
		if before, after := insideBefore[e.owner], inside[e.owner]; before != after && (before.kind != "" || after.kind != "") {
			fail("it made, changed or deleted the owner of " + id)
		}
		for token, t := range inside {
			if t.owner != "" && t.owner == e.owner && insideBefore[token].owner != t.owner {
				fail("it gave " + token + " the owner of " + id)
			}
		}
		if strings.Contains(r.body, `"`+id+`"`) {
			fail("it names " + id)
		}
	}
	if secret := r.field("token"); secret != "" {
		tr.secrets[secret] = true
	}
	if r.status == 201 && r.field("token") != "" {
		tr.created = append(tr.created, r.field("id"))
	}
	tr.created = slices.DeleteFunc(tr.created, func(id string) bool { return inside[id].text == "" })
	store := tr.store()
	for secret := range tr.secrets {
		e := store.BySecret([]byte(secret))
		if len(e) == 0 {
			delete(tr.secrets, secret)
		} else if inside[e[0].ID()].text == "" || !allowed(strings.Fields(e[0].Scopes())) {
			fail("the issuer holds a secret of " + e[0].ID())
		}
	}
	return r
}

func (tr *trial) store() *shadow.Snapshot {
	s, err := tr.backend.Read(tr.t.Context())
	must(tr.t, err)
	return s
}

// checkHidden wants an id that is out of reach to be answered as a missing one is.
func (tr *trial) checkHidden(id string) {
	for _, r := range []struct{ line, body string }{
		{"POST /v1/tokens/%s/rotate", ""},
		{"POST /v1/tokens/%s/rotate", `{"grace":"1h"}`},
		{"PATCH /v1/tokens/%s", `{"scopes":["read"]}`},
		{"PATCH /v1/tokens/%s", `{"scopes":["admin"]}`},
		{"PATCH /v1/tokens/%s", `{"disabled":true}`},
		{"DELETE /v1/tokens/%s", ""},
		{"GET /v1/tokens/%s", ""},
		{"PATCH /v1/owners/%s", `{"quota":null}`},
		{"DELETE /v1/owners/%s", ""},
		{"GET /v1/owners/%s", ""},
	} {
		got, missing := tr.check(fmt.Sprintf(r.line, id), r.body), tr.check(fmt.Sprintf(r.line, "cust-missing"), r.body)
		if got.status != 404 || got.body != missing.body {
			tr.t.Fatalf(r.line+": got %d %s, but for a missing id %s", id, got.status, got.body, missing.body)
		}
	}
}

// overtakingEdits each take away the right to an edit of "cust-target" that is waiting.
var overtakingEdits = []struct {
	name   string
	status int
	change func(*shadow.Draft) error
}{
	{"issuer deleted", 401, func(d *shadow.Draft) error { return d.Delete(issuerID) }},
	{"issuer disabled", 401, changing(issuerID, func(t *shadow.Token) { t.Disabled = true })},
	{"issuer expired", 401, changing(issuerID, func(t *shadow.Token) { t.Expires = time.Unix(1e9, 0) })},
	{"issuer rotated", 401, changing(issuerID, func(t *shadow.Token) { t.Current, _ = shadow.NewSHA256Credential(shadow.GenerateToken()) })},
	{"issuer demoted", 403, changing(issuerID, func(t *shadow.Token) { t.Issues = nil })},
	{"issuer tied to a network", 403, changing(issuerID, func(t *shadow.Token) { t.CIDRs = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")} })},
	{"prefix narrowed", 404, changing(issuerID, func(t *shadow.Token) { t.Issues.Prefix = "cust-x" })},
	{"scopes narrowed", 404, changing(issuerID, func(t *shadow.Token) { t.Issues.Scopes = []string{"write"} })},
	{"target made stronger", 404, changing("cust-target", func(t *shadow.Token) { t.Scopes = []string{"admin"} })},
	{"target made an issuer", 404, changing("cust-target", func(t *shadow.Token) { t.Issues = shopIssuer() })},
}

// checkOvertaken has an operator's edit land between a request's verdict and its edit.
func (tr *trial) checkOvertaken(kind int) {
	edit := overtakingEdits[kind]
	lines := []string{"POST /v1/tokens/cust-target/rotate", "DELETE /v1/tokens/cust-target", "PATCH /v1/tokens/cust-target"}
	if edit.status != 404 {
		lines = append(lines, "POST /v1/tokens")
	}
	for _, line := range lines {
		tr.add(shadow.Token{ID: "cust-target", Scopes: []string{"read"}})
		var body, digest string
		if strings.HasPrefix(line, "PATCH") {
			body = `{"scopes":[]}`
		}
		r := tr.overtake(request(tr.token, line, body), func(d *shadow.Draft) error {
			must(tr.t, edit.change(d))
			s, err := d.Snapshot()
			digest = s.EntriesDigest()
			return err
		})
		tr.statuses[r.status]++
		if r.status != edit.status || r.field("token") != "" || tr.store().EntriesDigest() != digest {
			tr.t.Fatalf("%s, %s while it waits: got %d %s, want %d and no change", line, edit.name, r.status, r.body, edit.status)
		}
		tr.restoreIssuer()
	}
	must(tr.t, shadow.Edit(tr.t.Context(), tr.file, func(d *shadow.Draft) error { return d.Delete("cust-target") }))
}

// operatorEdits moves a token out of the issuer's reach, with a secret that the
// issuer has not seen. Or it moves one back, or deletes it.
func (tr *trial) operatorEdits() {
	id := pick(tr.random, freeIDs...)
	inside, outside := tr.entries()
	operator := manage.New(manage.File(tr.file))
	switch away := outside[id].text != ""; {
	case inside[id].kind != "":
	case away && tr.random.IntN(2) == 0:
		tr.change(id, func(t *shadow.Token) { t.Scopes, t.Comment = nil, "" })
	case away:
		_, err := operator.Delete(tr.t.Context(), manage.Selection{IDs: []string{id}})
		must(tr.t, err)
	default:
		_, err := operator.Set(tr.t.Context(), manage.SetOptions{
			ID: id, Secret: secret.Generate(), Fields: manage.Fields{Scopes: &[]string{"admin", "write"}, Comment: new(hidden)},
		})
		must(tr.t, err)
	}
	tr.entries()
}

type keyedRequest struct{ line, body, id string }

// checkKeyed sends a create or a rotation with one of a few keys, and mostly repeats that key's request.
func (tr *trial) checkKeyed() {
	key, id := fmt.Sprint("Idempotency-Key: ", tr.random.IntN(len(tr.keyed)+1)), pick(tr.random, freeIDs...)
	next := pick(tr.random,
		keyedRequest{line: "POST /v1/tokens"},
		keyedRequest{line: "POST /v1/tokens", body: fmt.Sprintf(`{"id":%q}`, id)},
		keyedRequest{line: "POST /v1/tokens/" + url.PathEscape(id) + "/rotate", body: `{"grace":"1h"}`},
	)
	first, used := tr.keyed[key]
	if used && tr.random.IntN(3) > 0 {
		next = first
	}
	before := tr.store()
	r := tr.check(next.line, next.body, key)
	switch same := next.line == first.line && next.body == first.body; {
	case !used && r.status < 300:
		next.id = r.field("id")
		tr.keyed[key] = next
	case !used, !same && r.status == 422, same && (r.status == 404 || r.status == 409):
	case !same || r.field("id") != first.id || tr.store().Len() != before.Len() ||
		len(tr.store().ByID(first.id).Token().Previous) != len(before.ByID(first.id).Token().Previous):
		tr.t.Fatalf("%+v after %+v: got %d %s", next, first, r.status, r.body)
	}
}

// checkUsage has the daemon count one use of every token. The issuer must then see
// exactly the use of the tokens that are in reach, or were when they were deleted.
func (tr *trial) checkUsage() {
	tr.countUses(func(e *shadow.Entry) { tr.uses[[2]string{e.ID(), e.Owner()}]++ })
	tr.entries()
	owner := pick(tr.random, "cust-shared", "cust-acme", "other-owner")
	for _, query := range []string{"", "by=owner", "owner=" + owner} {
		want, got := map[[2]string]int{}, map[[2]string]int{}
		for ids, n := range tr.uses {
			switch {
			case !tr.inReach[ids[0]] || !allowedOwner(ids[1]):
			case query == "by=owner":
				want[[2]string{ids[1], ids[1]}] += n
			case query == "" || ids[1] == owner:
				want[ids] = n
			}
		}
		var report client.Usage
		must(tr.t, json.Unmarshal([]byte(tr.want(200, "GET /v1/usage?month="+usedAt.Format("2006-01")+"&"+query, "").body), &report))
		for _, row := range report.Rows {
			got[[2]string{row.ID, row.Owner}] = int(row.Requests)
		}
		if !maps.Equal(got, want) {
			tr.t.Fatalf("usage with %q is\n%v, want\n%v", query, got, want)
		}
	}
}

func (tr *trial) randomRequest() (line, body string) {
	r := tr.random
	id := pick(r, pick(r, freeIDs, freeIDs, guardedIDs)...)
	if len(tr.created) > 0 && r.IntN(3) == 0 {
		id = pick(r, tr.created...)
	}
	path := "/v1/tokens/" + pick(r, url.PathEscape(id), url.PathEscape(id), url.PathEscape(id), id, "cust-1/../"+id, "cust-1%2F..%2F"+url.PathEscape(id))

	ownerID := pick(r, pick(r, ownerIDs, ownerIDs, ownerIDs, guardedIDs)...)
	owner := pick(r, fmt.Sprintf(`"owner":%q`, ownerID), fmt.Sprintf(`"owner":%q`, ownerID), `"owner":null`)

	var fields []string
	for range r.IntN(4) {
		fields = append(fields, pick(r,
			`"scopes":`+pick(r, `["read"]`, `["write","read"]`, `[]`, `null`),
			`"scopes":`+pick(r, `["admin"]`, `["read","admin"]`, `["read admin"]`, `["read,admin"]`, `["READ"]`, `["\u0061dmin"]`),
			`"expires":`+pick(r, `"1h"`, `"2001-01-01"`, `null`),
			`"comment":`+pick(r, `"mine"`, `"\",\"scopes\":[\"admin\"],\"x\":\""`),
			`"meta":`+pick(r, `{"scopes":["admin"],"issues":{"prefix":"a"}}`, `null`),
			`"rate":`+pick(r, `"5/s"`, `null`),
			`"quota":`+pick(r, `"5/d"`, `null`),
			owner, owner,
			`"cidrs":`+pick(r, `["192.0.2.0/24"]`, `null`),
			pick(r, `"disabled":true`, `"disabled":false`, `"issues":{"prefix":"a","scopes":["admin"]}`, `"Scopes":["admin"]`, `"id":"root"`),
		))
	}
	switch r.IntN(15) {
	case 10, 11:
		return "POST /v1/owners", fmt.Sprintf(`{"id":%q,"quota":"9/d"}`, ownerID)
	case 12:
		return "PATCH /v1/owners/" + ownerID, pick(r, `{"quota":null}`, `{"disabled":true}`, `{"scopes":["admin"]}`)
	case 13:
		return pick(r, "DELETE /v1/owners/"+ownerID, "GET /v1/owners/"+ownerID), ""
	case 14:
		return pick(r, "GET /v1/owners", "GET /v1/tokens?owner="+ownerID), ""
	case 0, 1, 2:
		if r.IntN(5) > 0 {
			fields = append(fields, fmt.Sprintf(`"id":%q`, id))
		}
		return "POST /v1/tokens", "{" + strings.Join(fields, ",") + "}"
	case 3, 4:
		return "PATCH " + path, "{" + strings.Join(fields, ",") + "}"
	case 5, 6:
		return "POST " + path + "/rotate", pick(r, "", `{"grace":"1h"}`, `{"scopes":["admin"]}`)
	case 7:
		return "DELETE " + path, ""
	case 8:
		return "GET " + path, ""
	}
	return "GET /v1/tokens?" + url.Values{
		"prefix": {pick(r, "", "", "c", "cust-", "root", id)}, "after": {pick(r, "", "", "A", id)}, "limit": {pick(r, "", "1", "3")},
	}.Encode(), ""
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }
