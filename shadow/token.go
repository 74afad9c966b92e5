package shadow

import (
	"bytes"
	"net/netip"
	"slices"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// A Kind says what an entry stands for. Only a token has secrets.
type Kind uint8

const (
	KindToken  Kind = iota
	KindOwner       // a customer, team or user, whose limits hold for all its tokens together
	KindPrefix      // the prefix of a former issuer, under which tokens are left; see [KeptPrefix]
)

// kindNames are the values of the field "kind", which a token does not have.
var kindNames = [...]string{KindOwner: "owner", KindPrefix: "prefix"}

// keptPrefixID starts the id of a kept prefix. No other id has a colon, so none can collide with it.
const keptPrefixID = "prefix:"

// KeptPrefix returns the entry that keeps the ids under prefix issued, when no issuer has that prefix any more.
func KeptPrefix(prefix string) Token { return Token{ID: keptPrefixID + prefix, Kind: KindPrefix} }

// A Token is the content of one entry, of any kind, as a value to read or change.
type Token struct {
	ID       string
	Kind     Kind
	Current  Credential
	Previous []Credential // earlier secrets, each valid until its Until
	Scopes   []string
	Comment  string
	Created  time.Time
	Expires  time.Time // zero for never
	Disabled bool
	Meta     []byte // a JSON object that is kept and never acted on, or nil

	CIDRs  []netip.Prefix // where requests may come from; empty for anywhere
	Rate   Rate           // zero for no limit
	Quota  Quota          // zero for no limit
	Owner  string         // the id of its owner, or empty
	Issues *Issuer        // nil unless the token is an issuer
}

// Rotate makes next the current secret. The present one stays valid until the
// time given, and earlier ones keep their times. With a zero until, every
// earlier secret ends now. So it does if the token has expired, or renewing it
// would bring them back.
func (t *Token) Rotate(next Credential, now, until time.Time) {
	outgoing := t.Current
	outgoing.Until = until
	t.Current = next
	if until.IsZero() || !t.Expires.IsZero() && !now.Before(t.Expires) {
		t.Previous = nil
		return
	}
	t.Previous = slices.DeleteFunc(append([]Credential{outgoing}, t.Previous...), func(c Credential) bool {
		returning := c.lookupName() != "" && c.lookupName() == next.lookupName()
		return returning || !c.Live(now)
	})
}

// differences names the fields in which a and b differ in meaning.
func differences(a, b Token) []string {
	var fields []string
	note := func(field string, same bool) {
		if !same {
			fields = append(fields, field)
		}
	}
	note("kind", a.Kind == b.Kind)
	note("secret", sameCredential(a.Current, b.Current))
	note("previous", slices.EqualFunc(a.Previous, b.Previous, sameCredential))
	note("scopes", slices.Equal(scopeSet(a.Scopes), scopeSet(b.Scopes)))
	note("comment", a.Comment == b.Comment)
	note("created", a.Created.Equal(b.Created))
	note("expires", a.Expires.Equal(b.Expires))
	note("disabled", a.Disabled == b.Disabled)
	note("meta", sameJSON(a.Meta, b.Meta))
	note("cidrs", slices.Equal(cidrSet(a.CIDRs), cidrSet(b.CIDRs)))
	note("rate", a.Rate == b.Rate)
	note("quota", a.Quota == b.Quota)
	note("owner", a.Owner == b.Owner)
	note("issues", sameIssuer(a.Issues, b.Issues))
	return fields
}

func sameIssuer(a, b *Issuer) bool {
	if a == nil || b == nil {
		return a == b
	}
	return a.Prefix == b.Prefix && a.Max == b.Max && slices.Equal(scopeSet(a.Scopes), scopeSet(b.Scopes))
}

func cidrSet(cidrs []netip.Prefix) []netip.Prefix {
	return slices.Compact(slices.SortedFunc(slices.Values(cidrs), netip.Prefix.Compare))
}

func sameCredential(a, b Credential) bool {
	return a.Key == b.Key && a.Hash == b.Hash && a.Until.Equal(b.Until)
}

func scopeSet(scopes []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(scopes)))
}

func sameJSON(a, b []byte) bool {
	canonical := func(text []byte) []byte {
		value := jsontext.Value(text).Clone()
		if value.Format(jsontext.ReorderRawObjects(true), json.JoinOptions(lenient...)) != nil {
			return text
		}
		return value
	}
	return bytes.Equal(a, b) || bytes.Equal(canonical(a), canonical(b))
}
