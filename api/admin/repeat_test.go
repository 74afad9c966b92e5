package admin_test

import (
	"net"
	"os"
	"strings"
	"testing"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

const (
	createLine = "POST /v1/tokens"
	rotateLine = "POST /v1/tokens/cust-1/rotate"
	keyHeader  = "Idempotency-Key: order-4711"
)

func (f *fixture) tokens() int { return strings.Count(f.stored(), `"hash"`) - 1 } // less the issuer

func TestARepeatedCreateGivesTheSameTokenAFreshSecret(t *testing.T) {
	f := newFixture(t)
	f.change(issuerID, func(t *shadow.Token) { t.Issues.Max = 1 })
	lost := f.want(201, createLine, `{"scopes": ["read"], "comment": "é"}`, keyHeader)
	again := f.want(201, createLine, `{"comment":"\u00e9","scopes":["read"]}`, keyHeader)
	if again.field("id") != lost.field("id") || again.header.Get("Location") != lost.header.Get("Location") || f.tokens() != 1 {
		t.Errorf("got %s and then %s", lost.body, again.body)
	}
	f.wantVerdict(verifycache.Invalid, lost.field("token"))
	f.wantVerdict(verifycache.Accepted, again.field("token"), "read")

	history, err := os.ReadFile(f.file + ".history")
	must(t, err)
	if strings.Contains(string(history)+f.stored()+strings.Join(f.log.lines(""), ""), "4711\"") {
		t.Error("the key is kept in the clear")
	}
}

func TestARepeatedRotationGivesNoFurtherGrace(t *testing.T) {
	f := newFixture(t)
	old := f.add(shadow.Token{ID: "cust-1"})
	lost := f.want(200, rotateLine, `{"grace": "1h"}`, keyHeader)
	var again response
	for range 5 { // one more than the earlier secrets that a token can have
		again = f.want(200, rotateLine, `{"grace": "1h"}`, keyHeader)
	}
	if again.field("previous") != lost.field("previous") {
		t.Errorf("the earlier secrets were %s, and are %s", lost.field("previous"), again.field("previous"))
	}
	f.wantVerdict(verifycache.Accepted, old)
	f.wantVerdict(verifycache.Invalid, lost.field("token"))
	f.wantVerdict(verifycache.Accepted, again.field("token"))
}

func TestARepeatThatCannotHoldChangesNothing(t *testing.T) {
	const body = `{"id": "cust-1"}`
	for name, c := range map[string]struct {
		between    func(*fixture)
		line, body string
		status     int
	}{
		"another body":  {func(*fixture) {}, createLine, `{"id": "cust-2"}`, 422},
		"another route": {func(*fixture) {}, "POST /v1/owners", body, 422},
		"deleted":       {func(f *fixture) { f.want(204, "DELETE /v1/tokens/cust-1", "") }, createLine, body, 404},
		"rotated":       {func(f *fixture) { f.want(200, rotateLine, "") }, createLine, body, 409},
		"in its grace":  {func(f *fixture) { f.want(200, rotateLine, `{"grace": "1h"}`) }, createLine, body, 409},
		"out of reach": {func(f *fixture) {
			f.change("cust-1", func(t *shadow.Token) { t.Scopes = []string{"admin"} })
		}, createLine, body, 404},
		"made again": {func(f *fixture) {
			f.want(204, "DELETE /v1/tokens/cust-1", "")
			f.want(201, createLine, body)
		}, createLine, body, 409},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.want(201, createLine, body, keyHeader)
			c.between(f)
			before := f.stored()
			if f.want(c.status, c.line, c.body, keyHeader); f.stored() != before {
				t.Error("the store has changed")
			}
		})
	}
}

func TestAKeyBelongsToOneIssuerAndOneID(t *testing.T) {
	f := newFixture(t)
	for _, id := range []string{"cust-1", "cust-2"} {
		f.add(shadow.Token{ID: id})
	}
	first := f.want(200, rotateLine, "", keyHeader)
	f.want(422, "POST /v1/tokens/cust-2/rotate", "", keyHeader)
	f.token = f.add(shadow.Token{ID: "other", Issues: shopIssuer()})
	f.want(201, createLine, "", keyHeader)
	f.wantVerdict(verifycache.Accepted, first.field("token"))

	for range 2 {
		f.want(201, "POST /v1/owners", `{"id": "cust-acme"}`, "Idempotency-Key: b")
	}
	f.want(400, createLine, "", "Idempotency-Key:")
	f.want(400, createLine, "", "Idempotency-Key: c", "Idempotency-Key: d")
	f.want(400, createLine, "", "Idempotency-Key: "+strings.Repeat("e", 256))
}

func TestRepeatsThatOverlapMakeOneToken(t *testing.T) {
	f := newFixture(t)
	var conns []net.Conn
	for range 16 {
		conns = append(conns, f.send(request(f.token, createLine, "", keyHeader)))
	}
	for _, conn := range conns {
		if r := f.receive(conn); r.status != 201 {
			t.Errorf("got %d %s", r.status, r.body)
		}
	}
	if f.tokens() != 1 {
		t.Errorf("there are %d tokens", f.tokens())
	}
}

// A writer that is killed between the history and the store leaves a line about a secret that never was.
func TestARepeatAfterAWriterWasKilled(t *testing.T) {
	f := newFixture(t)
	killed := func() {
		before := f.stored()
		f.want(201, createLine, "", keyHeader)
		must(t, os.WriteFile(f.file, []byte(before), 0o600))
	}
	killed()
	first := f.want(201, createLine, "", keyHeader)
	killed()
	if again := f.want(201, createLine, "", keyHeader); again.field("id") != first.field("id") || f.tokens() != 1 {
		t.Errorf("got %s and then %s", first.body, again.body)
	}
}
