package manage

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/shadow"
)

// Fields are what a token holds other than its id and secrets. A nil pointer leaves
// a field as it is, and a pointer to the zero value clears it.
type Fields struct {
	Scopes   *[]string
	Comment  *string
	Expires  *time.Time
	Disabled *bool
	Meta     *[]byte // a JSON object
	Rate     *shadow.Rate
	CIDRs    *[]netip.Prefix

	// IssuePrefix makes the token an issuer, and cannot be empty. IssueScopes
	// and IssueMax need it, unless the token is an issuer already.
	IssuePrefix *string
	IssueScopes *[]string
	IssueMax    *int // zero for [shadow.DefaultIssuerMax]
	// NoIssue makes an issuer an ordinary token. The tokens that it issued stay.
	NoIssue bool
}

func (f Fields) setsIssuer() bool {
	return f.IssuePrefix != nil || f.IssueScopes != nil || f.IssueMax != nil
}

// check refuses what no token can hold. secret is the one to be stored, or nil.
func (f Fields) check(secret *newSecret) error {
	var given shadow.Token
	if f.setsIssuer() {
		given.Issues = new(shadow.Issuer)
	}
	f.assign(&given)
	switch {
	case !utf8.ValidString(given.Comment):
		return invalid("comment", errors.New("a comment must be UTF-8"))
	case given.Meta != nil && !isObject(given.Meta):
		return invalid("meta", errors.New("meta must be a JSON object, with each name once"))
	case given.Expires.Year() < 0 || given.Expires.Year() > 9999:
		return invalid("expires", errors.New("an expiry must be within the years 0 to 9999"))
	}
	return cmp.Or(checkScopes("scopes", given.Scopes), checkLimits(given), f.checkIssuer(), checkNoSecret(publicTexts(given), secret))
}

// checkLimits refuses a rate or a range that the store could not read back.
func checkLimits(t shadow.Token) error {
	for _, cidr := range t.CIDRs {
		if _, err := shadow.ParseCIDR(cidr.String()); err != nil {
			return invalid("cidrs", err)
		}
	}
	if t.Rate.IsZero() {
		return nil
	}
	_, err := shadow.ParseRate(t.Rate.String())
	return invalid("rate", err)
}

func (f Fields) checkIssuer() error {
	switch {
	case f.setsIssuer() && f.NoIssue:
		return invalid("issues", errors.New("a token cannot both become an issuer and stop being one"))
	case f.IssuePrefix != nil && (*f.IssuePrefix == "" || shadow.CheckID(*f.IssuePrefix+"x") != nil):
		return invalid("issues", errors.New("an issuer's prefix must be the start of a valid id, and cannot be empty"))
	case f.IssueMax != nil && *f.IssueMax < 0:
		return invalid("issues", errors.New("an issuer's max cannot be negative"))
	case f.IssueScopes != nil:
		return checkScopes("issues", *f.IssueScopes)
	}
	return nil
}

// isObject also checks meta as deep as it will stand in the store, since the
// parser's limit on nesting would otherwise make the whole file bad.
func isObject(meta jsontext.Value) bool {
	return meta.Kind() == '{' && meta.IsValid() && jsontext.Value("[[["+string(meta)+"]]]").IsValid()
}

func checkScopes(field string, scopes []string) error {
	for _, scope := range scopes {
		if err := shadow.CheckScope(scope); err != nil {
			return invalid(field, err)
		}
	}
	return nil
}

// checkNewID refuses an id that no new token can have.
func checkNewID(id string, secret *newSecret) error {
	return cmp.Or(invalid("id", shadow.CheckID(id)), checkNoSecret([]publicText{{"id", id}}, secret))
}

// applyTo gives t the fields that are set.
func (f Fields) applyTo(t *shadow.Token) error {
	if f.setsIssuer() && t.Issues == nil {
		if f.IssuePrefix == nil {
			return invalid("issues", errors.New("an issuer needs a prefix"))
		}
		t.Issues = new(shadow.Issuer)
	}
	f.assign(t)
	return nil
}

func (f Fields) assign(t *shadow.Token) {
	assign(&t.Comment, f.Comment)
	assign(&t.Expires, f.Expires)
	assign(&t.Disabled, f.Disabled)
	assign(&t.Rate, f.Rate)
	assign(&t.CIDRs, f.CIDRs)
	if assign(&t.Meta, f.Meta); len(t.Meta) == 0 {
		t.Meta = nil
	}
	if f.Scopes != nil {
		t.Scopes = sortedSet(*f.Scopes)
	}
	if t.Issues != nil {
		assign(&t.Issues.Prefix, f.IssuePrefix)
		assign(&t.Issues.Max, f.IssueMax)
		if f.IssueScopes != nil {
			t.Issues.Scopes = sortedSet(*f.IssueScopes)
		}
	}
	if f.NoIssue {
		t.Issues = nil
	}
}

func assign[T any](field, value *T) {
	if value != nil {
		*field = *value
	}
}

func sortedSet(words []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(words)))
}
