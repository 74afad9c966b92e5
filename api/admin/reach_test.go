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

	"github.com/tokend/tokend/shadow"
)

var firstSeed = flag.Uint64("seed", 1, "the first seed of TestIssuerStaysWithinReach")

// hidden is in the comment of every entry that is out of reach, and in no request.
const hidden = "out-of-reach"

// The ids of entries that are out of reach from the start, and of some that requests create.
var (
	guardedIDs = []string{issuerID, "cust-strong", "cust-issuer", "cust-locked", "cust-twin-a", "cust-twin-b", "root", "other-1", "cust", "Cust-1"}
	freeIDs    = []string{"cust-1", "cust-2", "cust-3", "cust-4", "cust-a/rotate", "cust-../root", "cust-%2F", "cust-é"}
)

const trialMax = 6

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
				case 2:
					tr.operatorChangesScopes()
				default:
					tr.check(tr.randomRequest())
				}
			}
			for _, status := range []int{200, 201, 204, 400, 401, 403, 404, 409} {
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
}

func newTrial(t *testing.T, seed uint64) *trial {
	tr := &trial{newFixture(t), rand.New(rand.NewPCG(seed, 0)), map[string]bool{}, nil, map[int]int{}}
	entry := func(c shadow.Credential, rest string) json.RawMessage {
		return fmt.Appendf(nil, `{"key":%q,"hash":%q,"comment":%q%s}`, c.Key, c.Hash.Text(), hidden, rest)
	}
	fresh := func(rest string) json.RawMessage {
		_, c := newSecret(t)
		return entry(c, rest)
	}
	_, shared := newSecret(t)
	text, err := json.Marshal(storeFile{1, map[string]json.RawMessage{
		"cust-strong": fresh(`,"scopes":["admin","read"]`),
		"cust-issuer": fresh(`,"issues":{"prefix":"cust-","scopes":["admin"]}`),
		"cust-locked": fresh(`,"colour":"red"`),
		"cust-twin-a": entry(shared, ""),
		"cust-twin-b": entry(shared, `,"scopes":["admin"]`),
		"root":        fresh(`,"scopes":["admin"]`),
		"other-1":     fresh(`,"scopes":["read"]`),
		"cust":        fresh(""),
		"Cust-1":      fresh(""),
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

// entries returns each entry's JSON, split by whether the issuer should reach it.
func (tr *trial) entries() (inside, outside map[string]string) {
	var file storeFile
	must(tr.t, json.Unmarshal([]byte(tr.stored()), &file))
	inside, outside = map[string]string{}, map[string]string{}
	for id, text := range file.Tokens {
		var e struct {
			Scopes []string
			Issues json.RawMessage
		}
		must(tr.t, json.Unmarshal(text, &e))
		if strings.HasPrefix(id, "cust-") && allowed(e.Scopes) && e.Issues == nil && id != "cust-locked" && id != "cust-twin-a" {
			inside[id] = string(text)
		} else {
			outside[id] = string(text)
		}
	}
	return inside, outside
}

func allowed(scopes []string) bool {
	return !slices.ContainsFunc(scopes, func(scope string) bool { return scope != "read" && scope != "write" })
}

// check makes a request, and holds the reply and the store to the issuer's limits.
func (tr *trial) check(line, body string) response {
	tr.t.Helper()
	insideBefore, outsideBefore := tr.entries()
	r := tr.call(line, body)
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
	for id := range outside {
		if strings.Contains(r.body, `"`+id+`"`) {
			fail("it names " + id)
		}
	}
	if secret := r.field("token"); secret != "" {
		tr.secrets[secret] = true
	}
	if r.status == 201 {
		tr.created = append(tr.created, r.field("id"))
	}
	tr.created = slices.DeleteFunc(tr.created, func(id string) bool { return inside[id] == "" })
	store := tr.store()
	for secret := range tr.secrets {
		e := store.BySecret([]byte(secret))
		if len(e) == 0 {
			delete(tr.secrets, secret)
		} else if inside[e[0].ID()] == "" || !allowed(strings.Fields(e[0].Scopes())) {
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

// operatorChangesScopes moves one of the issuer's tokens out of its reach, with a
// secret that the issuer has not seen, or back.
func (tr *trial) operatorChangesScopes() {
	id := pick(tr.random, freeIDs...)
	if _, outside := tr.entries(); outside[id] != "" {
		tr.change(id, func(t *shadow.Token) { t.Scopes, t.Comment = nil, "" })
	} else {
		tr.add(shadow.Token{ID: id, Scopes: []string{"admin", "write"}, Comment: hidden})
	}
}

func (tr *trial) randomRequest() (line, body string) {
	r := tr.random
	id := pick(r, pick(r, freeIDs, freeIDs, guardedIDs)...)
	if len(tr.created) > 0 && r.IntN(3) == 0 {
		id = pick(r, tr.created...)
	}
	path := "/v1/tokens/" + pick(r, url.PathEscape(id), url.PathEscape(id), url.PathEscape(id), id, "cust-1/../"+id, "cust-1%2F..%2F"+url.PathEscape(id))

	var fields []string
	for range r.IntN(4) {
		fields = append(fields, pick(r,
			`"scopes":`+pick(r, `["read"]`, `["write","read"]`, `[]`, `null`),
			`"scopes":`+pick(r, `["admin"]`, `["read","admin"]`, `["read admin"]`, `["read,admin"]`, `["READ"]`, `["\u0061dmin"]`),
			`"expires":`+pick(r, `"1h"`, `"2001-01-01"`, `null`),
			`"comment":`+pick(r, `"mine"`, `"\",\"scopes\":[\"admin\"],\"x\":\""`),
			`"meta":`+pick(r, `{"scopes":["admin"],"issues":{"prefix":"a"}}`, `null`),
			`"rate":`+pick(r, `"5/s"`, `null`),
			`"cidrs":`+pick(r, `["192.0.2.0/24"]`, `null`),
			pick(r, `"disabled":true`, `"disabled":false`, `"issues":{"prefix":"a","scopes":["admin"]}`, `"Scopes":["admin"]`, `"id":"root"`),
		))
	}
	switch r.IntN(10) {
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
