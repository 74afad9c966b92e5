package admin

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// Nothing in this file quotes a value in an error, since any may be a misplaced secret.

const (
	defaultLimit = 100
	maxLimit     = 1000
)

// The fields that each body may have.
var (
	createFields = []string{"id", "scopes", "expires", "comment", "meta", "rate", "cidrs"}
	updateFields = []string{"scopes", "expires", "comment", "meta", "rate", "cidrs", "disabled"}
	rotateFields = []string{"grace"}
)

// params are what a request's path, query and body say.
type params struct {
	id     string
	fields manage.Fields
	grace  time.Duration
	page   manage.ListOptions
}

// parseBody understands all of a body or none, so that a typo cannot drop a
// limit. An empty body is an empty object.
func (p *params) parseBody(body []byte, allowed []string) error {
	body = bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\uFEFF")))
	if len(body) == 0 {
		return nil
	}
	if len(allowed) == 0 {
		return errors.New("this route takes no body")
	}
	var members map[string]jsontext.Value
	if err := json.Unmarshal(body, &members); err != nil || members == nil {
		return explainJSON(err, allowed)
	}
	for _, name := range slices.Sorted(maps.Keys(members)) {
		if !slices.Contains(allowed, name) {
			return fmt.Errorf("unknown field%s; this route takes %s", wire.Mention(name), strings.Join(allowed, ", "))
		}
		if err := p.setField(name, members[name]); err != nil {
			return fieldError(name, err)
		}
	}
	return nil
}

func fieldError(name string, err error) error { return fmt.Errorf("the field %q: %w", name, err) }

// setField takes null for the field's zero value.
func (p *params) setField(name string, value jsontext.Value) (err error) {
	f := &p.fields
	switch name {
	case "id":
		var id *string
		id, err = decodeText(value, func(id string) (string, error) { return id, shadow.CheckID(id) })
		p.id = *id
	case "scopes":
		f.Scopes, err = decode[[]string](value, "an array of strings")
	case "expires":
		f.Expires, err = decodeText(value, func(text string) (time.Time, error) { return manage.ParseExpiry(text, time.Now()) })
	case "comment":
		f.Comment, err = decode[string](value, "a string")
	case "meta":
		f.Meta = new([]byte)
		if value.Kind() != 'n' {
			*f.Meta = value
		}
	case "rate":
		f.Rate, err = decodeText(value, parseRate)
	case "cidrs":
		f.CIDRs, err = decodeCIDRs(value)
	case "disabled":
		f.Disabled, err = decode[bool](value, "true or false")
	case "grace":
		var grace *time.Duration
		grace, err = decodeText(value, manage.ParseDuration)
		p.grace = *grace
	}
	return err
}

// decode never returns nil. kind describes a T for the error.
func decode[T any](value jsontext.Value, kind string) (*T, error) {
	decoded := new(T)
	if json.Unmarshal(value, decoded) != nil {
		return decoded, errors.New("it must be " + kind)
	}
	return decoded, nil
}

// decodeText parses a JSON string. It never returns nil.
func decodeText[T any](value jsontext.Value, parse func(string) (T, error)) (*T, error) {
	text, err := decode[string](value, "a string")
	if err != nil || value.Kind() == 'n' {
		return new(T), err
	}
	parsed, err := parse(*text)
	return &parsed, err
}

// parseRate also takes the empty rate of a reply, so that one can be sent back.
func parseRate(text string) (shadow.Rate, error) {
	if text == "" || text == "none" {
		return shadow.Rate{}, nil
	}
	return shadow.ParseRate(text)
}

func decodeCIDRs(value jsontext.Value) (*[]netip.Prefix, error) {
	texts, err := decode[[]string](value, "an array of strings")
	if err != nil {
		return nil, err
	}
	ranges := make([]netip.Prefix, len(*texts))
	for i, text := range *texts {
		if ranges[i], err = shadow.ParseCIDR(text); err != nil {
			return nil, err
		}
	}
	return &ranges, nil
}

// explainJSON rewords err, whose own message can quote the body.
func explainJSON(err error, allowed []string) error {
	syntax, ok := errors.AsType[*jsontext.SyntacticError](err)
	if !ok {
		return errors.New("the body must be a JSON object")
	}
	cause := fmt.Errorf("the body is not valid JSON in UTF-8, at byte %d", syntax.ByteOffset)
	if errors.Is(err, jsontext.ErrDuplicateName) {
		cause = errors.New("a name is given twice")
	}
	field, _, _ := strings.Cut(strings.TrimPrefix(string(syntax.JSONPointer), "/"), "/")
	if slices.Contains(allowed, field) {
		return fieldError(field, cause)
	}
	return cause
}

// parsePage reads the query of a list.
func (p *params) parsePage(query string) error {
	values, err := url.ParseQuery(query)
	if err != nil {
		return errors.New("the query has a bad percent-escape or a semicolon")
	}
	p.page = manage.ListOptions{Prefix: values.Get("prefix"), After: values.Get("after"), Limit: defaultLimit}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		switch {
		case name != "prefix" && name != "after" && name != "limit":
			return fmt.Errorf("unknown parameter%s; this route takes prefix, after, limit", wire.Mention(name))
		case len(values[name]) > 1:
			return fmt.Errorf("the parameter %q is given twice", name)
		}
	}
	if limit := values.Get("limit"); limit != "" {
		if p.page.Limit, err = strconv.Atoi(limit); err != nil || p.page.Limit < 1 || p.page.Limit > maxLimit {
			return fmt.Errorf(`the parameter "limit" must be a number from 1 to %d`, maxLimit)
		}
	}
	return nil
}
