package shadow

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/shadow/secret"
)

var errTwoSecrets = errors.New("more than one of its live secrets is not a generated token")

// An Entry is one id of a snapshot. It never changes.
//
// It is a line of a chunk, and is decoded when first asked about, so that a large
// store costs little more than its bytes.
type Entry struct {
	id    string
	chunk *chunk
	index int32 // in chunk.entries
	// The name starts at chunk.text[nameAt], and the value is chunk.text[valueAt:end].
	nameAt, valueAt, end uint32
	kind                 Kind
	// conflict is set on a copy of the entry, in a snapshot where another entry
	// has one of its KEYs or foreign tokens.
	conflict *error
}

// fields are what a verdict needs of an entry.
type fields struct {
	fault       error        // a fault that time cannot remove
	credentials []Credential // the current one first
	scopes      string       // joined by spaces
	expires     time.Time
	disabled    bool
	hint        atomic.Uint32
	cidrs       []netip.Prefix
	rate        Rate
	quota       Quota
	owner       string
	meta        string
	issuer      *Issuer

	// lookupNames is set only where a locked entry has too many credentials to search one by one.
	lookupNames map[string]bool
}

func (e *Entry) name() string { return e.chunk.text[e.nameAt : e.valueAt-uint32(len(afterName))] }

func (e *Entry) line() string {
	return e.chunk.text[e.nameAt-uint32(len(lineStart)) : e.end+uint32(len(lineEnd))]
}

// JSON returns the entry's value as it is stored, hashes included. Writing it
// back leaves the entry as it is, even one that is locked.
func (e *Entry) JSON() string { return e.chunk.text[e.valueAt:e.end] }

// fields decodes the entry once. It works on a copy of the text, so that a hash
// which a cache holds on to does not keep the whole chunk in memory.
func (e *Entry) fields() *fields {
	decoded := &e.chunk.decoded[e.index]
	f := decoded.Load()
	if f == nil {
		f = decodeFields(e.name(), strings.Clone(e.JSON()))
		if !decoded.CompareAndSwap(nil, f) {
			f = decoded.Load()
		}
	}
	return f
}

func decodeFields(name, value string) *fields {
	t, fault := decodeToken(name, value)
	f := &fields{
		fault: fault, credentials: append([]Credential{t.Current}, t.Previous...), scopes: strings.Join(t.Scopes, " "),
		expires: t.Expires, disabled: t.Disabled, cidrs: t.CIDRs, rate: t.Rate, issuer: t.Issues,
		quota: t.Quota, owner: t.Owner, meta: string(t.Meta),
	}
	if len(t.Previous) > maxPrevious {
		f.lookupNames = make(map[string]bool)
		for _, c := range f.credentials {
			f.lookupNames[c.lookupName()] = true
		}
	}
	return f
}

// ID returns the entry's id.
func (e *Entry) ID() string { return e.id }

// Hint returns a word in which the daemon notes where it counts the entry's uses. It
// starts at zero whenever the entry is parsed, and means nothing to this package.
func (e *Entry) Hint() *atomic.Uint32 { return &e.fields().hint }

// Kind says whether the entry is a token, an owner or a kept prefix.
func (e *Entry) Kind() Kind { return e.kind }

// Format prints the id alone, whatever the verb, so that hashes cannot reach a log by accident.
func (e Entry) Format(f fmt.State, _ rune) { fmt.Fprint(f, "entry ", secret.Quote(e.id)) }

// Fault says why the entry is locked at now, or returns nil. A locked entry
// accepts no secret.
func (e *Entry) Fault(now time.Time) error {
	if fault := e.lastingFault(); fault != nil {
		return fault
	}
	return e.fields().checkLiveSecrets(now)
}

// lastingFault returns a fault that only an edit can remove.
func (e *Entry) lastingFault() error {
	if e.conflict != nil {
		return cmp.Or(e.fields().fault, *e.conflict)
	}
	return e.fields().fault
}

// checkLiveSecrets makes sure that a presented secret needs at most one hash. Otherwise
// a guess could cost five.
func (f *fields) checkLiveSecrets(now time.Time) error {
	keyless := 0
	for i := range f.credentials {
		if c := &f.credentials[i]; c.Key == "" && c.Live(now) {
			keyless++
		}
	}
	if keyless > 1 {
		return errTwoSecrets
	}
	return nil
}

// Disabled reports whether the token is switched off.
func (e *Entry) Disabled() bool { return e.fields().disabled }

// Expires returns when the token expires, or the zero time for never.
func (e *Entry) Expires() time.Time { return e.fields().expires }

// Expired reports whether the token has expired at now.
func (e *Entry) Expired(now time.Time) bool {
	expires := e.Expires()
	return !expires.IsZero() && !now.Before(expires)
}

// Scopes returns the token's scopes, separated by spaces.
func (e *Entry) Scopes() string { return e.fields().scopes }

// HasScope reports whether the token holds exactly this scope.
func (e *Entry) HasScope(scope string) bool {
	for held := range strings.FieldsSeq(e.Scopes()) {
		if held == scope {
			return true
		}
	}
	return false
}

// HasScopes reports whether the token holds every one of scopes. Its time is in
// proportion to the number held plus the number asked for.
func (e *Entry) HasScopes(scopes []string) bool {
	const few = 4 // scanning the held scopes this often is cheaper than making a set
	if len(scopes) <= few {
		return !slices.ContainsFunc(scopes, func(scope string) bool { return !e.HasScope(scope) })
	}
	missing := make(map[string]struct{}, len(scopes))
	for _, scope := range scopes {
		missing[scope] = struct{}{}
	}
	for held := range strings.FieldsSeq(e.Scopes()) {
		delete(missing, held)
	}
	return len(missing) == 0
}

// Rate returns the token's rate limit, which is zero for none.
func (e *Entry) Rate() Rate { return e.fields().rate }

// Quota returns the entry's quota, which is zero for none.
func (e *Entry) Quota() Quota { return e.fields().quota }

// Owner returns the id of the token's owner, or "". [Snapshot.OwnerOf] finds its entry.
func (e *Entry) Owner() string { return e.fields().owner }

// Meta returns the JSON text that the entry's "meta" holds for key, or "" if it has none.
func (e *Entry) Meta(key string) (value string) {
	if meta := e.fields().meta; meta != "" {
		_ = decodeObject(meta, func(field, text string) error { // a repeated key is no fault here
			if field == key {
				value = text
			}
			return nil
		})
	}
	return value
}

// AllowsAddress reports whether the token may be used from address. A token that
// has ranges does not allow the zero address, which stands for an unknown one.
func (e *Entry) AllowsAddress(address netip.Addr) bool {
	cidrs := e.fields().cidrs
	if len(cidrs) == 0 {
		return true
	}
	address = address.Unmap().WithZone("")
	return slices.ContainsFunc(cidrs, func(cidr netip.Prefix) bool { return cidr.Contains(address) })
}

// Issuer returns what the token may issue, and whether it is an issuer at all.
func (e *Entry) Issuer() (Issuer, bool) {
	issuer := e.fields().issuer
	if issuer == nil {
		return Issuer{}, false
	}
	return Issuer{issuer.Prefix, slices.Clone(issuer.Scopes), issuer.Max}, true
}

// Credential returns the live secret with the given KEY or, for an empty key,
// the live secret that is not a generated token. A locked entry has none.
func (e *Entry) Credential(key string, now time.Time) (Credential, bool) {
	for _, c := range e.fields().credentials {
		if e.kind == KindToken && c.Key == key && c.Live(now) && e.Fault(now) == nil {
			return c, true
		}
	}
	return Credential{}, false
}

// Credentials returns the secrets that the entry lists, live or not, with the
// current one first. A nil entry has none. The caller must not change them.
func (e *Entry) Credentials() []Credential {
	if e == nil {
		return nil
	}
	list := e.fields().credentials
	if unreadable := func(c Credential) bool { return c == Credential{} }; slices.ContainsFunc(list, unreadable) {
		return slices.DeleteFunc(slices.Clone(list), unreadable)
	}
	return list
}

// IssuedPrefix returns the prefix of an issuer or of a kept prefix, and "" for any other entry.
func (e *Entry) IssuedPrefix() string {
	if prefix, kept := strings.CutPrefix(e.id, keptPrefixID); kept {
		return prefix
	}
	issuer, _ := e.Issuer()
	return issuer.Prefix
}

// lists reports whether the entry has a secret, live or not, with that lookup name.
func (e *Entry) lists(name string) bool {
	f := e.fields()
	if f.lookupNames != nil {
		return f.lookupNames[name]
	}
	return slices.ContainsFunc(f.credentials, func(c Credential) bool { return c.lookupName() == name })
}

// Token returns a copy of the entry's content. Of a locked entry, it returns
// what could be understood.
func (e *Entry) Token() Token {
	t, _ := decodeToken(e.name(), strings.Clone(e.JSON())) // Fault reports the error
	t.ID = e.id
	return t
}

// newEntry returns an entry that belongs to no snapshot yet.
func newEntry(id, value string) (*Entry, error) {
	name, err := jsontext.AppendQuote(nil, id)
	if err != nil {
		return nil, errors.New("an id must be UTF-8")
	}
	r := &chunk{text: string(appendLine(nil, string(name), value))}
	if !r.parse() || len(r.entries) != 1 {
		return nil, errors.New("an entry must be valid JSON on one line, nested at most 10,000 deep")
	}
	return &r.entries[0], nil
}
