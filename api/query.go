package api

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strings"

	"github.com/tokend/tokend/api/internal/authheader"
	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/shadow"
)

// authOptions are what a proxy asks for in its URL.
type authOptions struct {
	scopes     []string
	challenge  string
	header     string // the only header that is read; empty for the usual two
	address    netip.Addr
	hasAddress bool // the proxy gave an address, perhaps an unknown one
	jsonBody   bool // a refusal has a body
}

// parseQuery understands all of a query or none, so that a typo cannot drop a scope.
func parseQuery(query string) (authOptions, error) {
	o := authOptions{challenge: wire.BearerChallenge}
	for pair := range strings.SplitSeq(query, "&") {
		if pair == "" {
			continue
		}
		name, value, _ := strings.Cut(pair, "=")
		if err := o.set(name, value); err != nil {
			return o, err
		}
	}
	return o, nil
}

func (o *authOptions) set(name, escaped string) error {
	value, err := url.QueryUnescape(escaped)
	switch name {
	case "scope":
		if err != nil {
			return errors.New(`the parameter "scope" has a bad percent-escape`)
		}
		if err := o.require(value); err != nil {
			return fmt.Errorf(`the parameter "scope": %w`, err)
		}
	case "challenge":
		switch value {
		case "basic":
			o.challenge = wire.BasicChallenge
		case "bearer":
			o.challenge = wire.BearerChallenge
		default:
			return errors.New(`the parameter "challenge" must be basic or bearer`)
		}
	case "header":
		if o.header != "" || !authheader.IsName(value) {
			return errors.New(`the parameter "header" must be given once, and name one header`)
		}
		o.header = value
	case "address":
		if strings.HasPrefix(escaped, "fe80::") { // proxies do not escape the "%" before its zone
			value, err = escaped, nil
		}
		address, ok := parseGivenAddress(value)
		if o.hasAddress || !ok || err != nil {
			return errors.New(`the parameter "address" must be given once, and be an IP address`)
		}
		o.address, o.hasAddress = address, true
	case "body":
		if o.jsonBody = value == "json"; !o.jsonBody {
			return errors.New(`the parameter "body" must be json`)
		}
	default:
		return fmt.Errorf(`unknown parameter%s; there are only "scope", "challenge", "header", "address" and "body"`, wire.Mention(name))
	}
	return nil
}

// parseEnvoyScopes reads the SCOPES of /v1/envoy/SCOPES/….
func parseEnvoyScopes(list string) (authOptions, error) {
	o := authOptions{challenge: wire.BearerChallenge}
	if list == "-" {
		return o, nil
	}
	if err := o.require(list); err != nil {
		return o, fmt.Errorf(`bad SCOPES in the path ("-" means none): %w`, err)
	}
	return o, nil
}

// require adds a comma-separated list of scopes.
func (o *authOptions) require(list string) error {
	for scope := range strings.SplitSeq(list, ",") {
		if err := shadow.CheckScope(scope); err != nil {
			return err
		}
		o.scopes = append(o.scopes, scope)
	}
	return nil
}

// An optionsCache saves parsing, and allocating for, the few URLs that a proxy
// sends again and again. The nil cache keeps nothing.
type optionsCache map[string]authOptions

func (c optionsCache) parse(text []byte, parse func(string) (authOptions, error)) (authOptions, error) {
	const maxEntries, maxText = 256, 256
	if o, found := c[string(text)]; found {
		return o, nil
	}
	key := string(text)
	o, err := parse(key)
	// A token that was put in a URL by mistake must not be kept.
	if c != nil && err == nil && len(key) <= maxText && !shadow.ContainsToken(key) {
		if len(c) >= maxEntries {
			clear(c)
		}
		c[key] = o
	}
	return o, err
}
