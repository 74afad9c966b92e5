package shadow

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/go-json-experiment/json"

	"github.com/tokend/tokend/shadow/internal/crypt"
	"github.com/tokend/tokend/shadow/secret"
)

const maxPrevious = 4

// decodeToken decodes one member of "tokens" from well-formed JSON. It returns
// the first fault, together with everything that could be understood.
func decodeToken(name, value string) (Token, error) {
	var t Token
	fault := decodeString(name, &t.ID)
	if !utf8.ValidString(value) {
		fault = cmp.Or(fault, errNotUTF8)
	}
	err := decodeObject(value, func(field, value string) error {
		switch field {
		case "previous":
			return decodeArray(value, &t.Previous, decodePrevious)
		case "scopes":
			return decodeArray(value, &t.Scopes, decodeScope)
		case "comment":
			return decodeString(value, &t.Comment)
		case "created":
			return decodeTime(value, &t.Created)
		case "expires":
			return decodeTime(value, &t.Expires)
		case "disabled":
			return decodeBool(value, &t.Disabled)
		case "meta":
			t.Meta = []byte(value)
			return expect(value, '{', "an object")
		case "cidrs":
			return decodeCIDRs(value, &t.CIDRs)
		case "rate":
			return decodeParsed(value, &t.Rate, ParseRate)
		case "quota":
			return decodeParsed(value, &t.Quota, ParseQuota)
		case "owner":
			return cmp.Or(decodeString(value, &t.Owner), CheckID(t.Owner))
		case "kind":
			return decodeParsed(value, &t.Kind, parseKind)
		case "issues":
			t.Issues = &Issuer{Max: DefaultIssuerMax}
			return decodeIssuer(value, t.Issues)
		}
		return decodeCredentialField(field, value, &t.Current)
	})
	return t, cmp.Or(fault, t.checkID(), err, t.checkFields())
}

func parseKind(name string) (Kind, error) {
	if kind := slices.Index(kindNames[:], name); kind > 0 {
		return Kind(kind), nil
	}
	return KindToken, errors.New(`must be "owner" or "prefix"; a token has no "kind"`)
}

func (t *Token) checkID() error {
	if t.Kind != KindPrefix {
		return CheckID(t.ID)
	}
	if prefix, ok := strings.CutPrefix(t.ID, keptPrefixID); !ok || !isPrefix(prefix) {
		return fmt.Errorf("the id of a kept prefix is %q and then the start of an id", keptPrefixID)
	}
	return nil
}

func isPrefix(text string) bool { return text != "" && CheckID(text+"x") == nil }

// checkFields refuses fields that do not go together.
func (t *Token) checkFields() error {
	switch {
	case t.Issues != nil && (t.Owner != "" || !t.Quota.IsZero()):
		return errors.New("an issuer has no owner and no quota")
	case t.Kind == KindToken:
		return cmp.Or(checkCredential(t.Current), checkPrevious(*t))
	case t.Current != Credential{} || len(t.Previous) > 0 || len(t.Scopes) > 0 || t.Owner != "" || t.Issues != nil:
		return errors.New("only a token can have a secret, scopes or an owner, or be an issuer")
	case t.Kind == KindPrefix && (t.Disabled || !t.Expires.IsZero() || t.CIDRs != nil || !t.Rate.IsZero() || !t.Quota.IsZero()):
		return errors.New("a kept prefix cannot be disabled or limited")
	}
	return nil
}

// An outline is what a snapshot must know of every entry, locked or not, before any is decoded.
type outline struct {
	names    []string // the lookup name of each secret that decodeToken would find
	prefixes []string // the one that it issues under; a locked entry may give several
	owner    string
	kind     Kind
}

// read adds what value holds. It skips all else, and so is several times faster
// than decodeToken, to which it leaves the faults.
func (o *outline) read(value string, isPrevious bool) {
	var (
		c        Credential
		previous = "[]"
	)
	_ = decodeObject(value, func(field, value string) error {
		switch {
		case field == "key", field == "hash" && (c.Hash.Foreign() || mayBeForeign(value)):
			_ = decodeCredentialField(field, value, &c)
		case isPrevious:
		case field == "previous" && value[0] == '[':
			previous = value
		case field == "owner":
			_ = decodeString(value, &o.owner)
		case field == "kind":
			_ = decodeParsed(value, &o.kind, parseKind)
		case strings.EqualFold(field, "issues"):
			_ = decodeObject(value, func(field, value string) error {
				var prefix string
				if strings.EqualFold(field, "prefix") && decodeString(value, &prefix) == nil {
					o.prefixes = append(o.prefixes, prefix)
				}
				return nil
			})
		}
		return nil
	})
	if name := c.lookupName(); name != "" {
		o.names = append(o.names, name)
	}
	for item := range children(previous) {
		o.read(item, true)
	}
}

func mayBeForeign(value string) bool {
	var text string
	return decodeString(value, &text) == nil && crypt.LooksForeign(text)
}

func decodePrevious(value string, c *Credential) error {
	err := decodeObject(value, func(field, value string) error {
		if field == "until" {
			return decodeTime(value, &c.Until)
		}
		return decodeCredentialField(field, value, c)
	})
	if err == nil && c.Until.IsZero() {
		err = errors.New(`"until" is missing`)
	}
	return cmp.Or(err, checkCredential(*c))
}

func decodeCredentialField(field, value string, c *Credential) (err error) {
	switch field {
	case "key":
		if err = decodeString(value, &c.Key); err == nil && !secret.ValidKey(c.Key) {
			c.Key = ""
			err = errors.New("must be 12 letters and digits")
		}
	case "hash":
		err = decodeParsed(value, &c.Hash, ParseHash)
	default:
		err = errUnknownField
	}
	return err
}

func checkCredential(c Credential) error {
	switch {
	case c.Hash == Hash{}:
		return errors.New(`"hash" is missing`)
	case c.Hash.TokenOnly() && c.Key == "":
		return errors.New(`a $sha256$ hash is for a generated token, and needs its "key"`)
	case c.Hash.Foreign() && c.Key != "":
		return errors.New(`a foreign token has no "key"`)
	}
	return nil
}

func checkPrevious(t Token) error {
	if len(t.Previous) > maxPrevious {
		return fmt.Errorf("it has more than %d earlier secrets", maxPrevious)
	}
	for i, c := range t.Previous {
		sameKey := func(other Credential) bool { return other.Key == c.Key }
		if c.Key != "" && (sameKey(t.Current) || slices.ContainsFunc(t.Previous[:i], sameKey)) {
			return errors.New("two of its secrets have one KEY")
		}
	}
	return nil
}

func decodeScope(value string, scope *string) error {
	if err := decodeString(value, scope); err != nil {
		return err
	}
	return CheckScope(*scope)
}

// decodeCIDRs refuses an empty list, which could mean anywhere or nowhere.
func decodeCIDRs(value string, cidrs *[]netip.Prefix) error {
	err := decodeArray(value, cidrs, func(item string, cidr *netip.Prefix) error { return decodeParsed(item, cidr, ParseCIDR) })
	if err == nil && len(*cidrs) == 0 {
		return errors.New("cannot be empty; leave the field out to allow every address")
	}
	return err
}

func decodeIssuer(value string, issuer *Issuer) error {
	err := decodeObject(value, func(field, value string) (err error) {
		switch field {
		case "prefix":
			return decodeString(value, &issuer.Prefix)
		case "scopes":
			return decodeArray(value, &issuer.Scopes, decodeScope)
		case "max":
			if issuer.Max, err = strconv.Atoi(value); err != nil || issuer.Max < 1 {
				return errors.New("must be a whole number above 0")
			}
			return nil
		}
		return errUnknownField
	})
	if err == nil && !isPrefix(issuer.Prefix) {
		return errors.New(`"prefix" must be the start of an id, and not empty`)
	}
	return err
}

// decodeParsed decodes a string and hands it to parse.
func decodeParsed[T Hash | Rate | Quota | Kind | netip.Prefix](value string, result *T, parse func(string) (T, error)) error {
	var text string
	err := decodeString(value, &text)
	if err == nil {
		*result, err = parse(text)
	}
	return err
}

func decodeTime(value string, t *time.Time) error {
	var text string
	if err := decodeString(value, &text); err != nil {
		return err
	}
	// RFC 3339 allows lower case, and a space for the T as `date --rfc-3339` prints.
	text = strings.Replace(strings.ToUpper(text), " ", "T", 1)
	// Package json is strict where package time takes offsets that it cannot write back.
	// The zero time stands for "never" in Go and for "long ago" in the file.
	if json.Unmarshal([]byte(`"`+text+`"`), t) != nil || t.IsZero() {
		return errors.New("must be an RFC 3339 time, such as 2030-01-31T12:00:00Z")
	}
	return nil
}
