package admin

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/api/internal/jsonbody"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

// Nothing in this file quotes a value in an error, since any may be a misplaced secret.

const (
	defaultLimit = 100
	maxLimit     = 1000
	maxKeyLen    = 255 // of an Idempotency-Key
)

// params are what a request's path, query and body say.
type params struct {
	id     string
	fields manage.Fields
	grace  time.Duration
	query  url.Values
	page   manage.ListOptions
}

// parseBody understands all of a body or none, so that a typo cannot drop a
// limit. An empty body is an empty object.
func (p *params) parseBody(body []byte, allowed []string) error {
	if body = trimBody(body); len(body) == 0 {
		return nil
	}
	if len(allowed) == 0 {
		return errors.New("this route takes no body")
	}
	var members map[string]jsontext.Value
	if err := json.Unmarshal(body, &members); err != nil || members == nil {
		return jsonbody.Explain(err, allowed)
	}
	for _, name := range slices.Sorted(maps.Keys(members)) {
		if !slices.Contains(allowed, name) {
			return jsonbody.Unknown(name, allowed)
		}
		if err := p.setField(name, members[name]); err != nil {
			return jsonbody.InField(name, err)
		}
	}
	return nil
}

func trimBody(body []byte) []byte { return bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\uFEFF"))) }

// canonical returns a valid body in a form that does not depend on its spacing or the order of its fields.
func canonical(body []byte) string {
	value := jsontext.Value(trimBody(body)).Clone()
	_ = value.Format(jsontext.ReorderRawObjects(true), jsontext.PreserveRawStrings(false)) // only an empty one fails
	return cmp.Or(string(value), "{}")
}

func (p *params) setField(name string, value jsontext.Value) error {
	kind := manage.Text
	if i := slices.IndexFunc(manage.TextFields, func(f manage.Field) bool { return f.Name == name }); i >= 0 {
		kind = manage.TextFields[i].Kind
	}
	texts, err := textsOf(value, kind)
	switch {
	case err != nil:
	case name != "id" && name != "grace":
		err = p.fields.Parse(name, time.Now(), texts...)
	case texts == nil:
	case name == "id":
		p.id, err = texts[0], shadow.CheckID(texts[0])
	default:
		p.grace, err = manage.ParseDuration(texts[0])
	}
	return err
}

// textsOf returns a JSON value in the form that [manage.Fields.Parse] takes. Null has no text.
func textsOf(value jsontext.Value, kind manage.Kind) (texts []string, err error) {
	switch {
	case value.Kind() == 'n':
	case kind == manage.List:
		if json.Unmarshal(value, &texts) != nil {
			err = errors.New("it must be an array of strings")
		}
	case kind == manage.Text:
		if texts = make([]string, 1); json.Unmarshal(value, &texts[0]) != nil {
			err = errors.New("it must be a string")
		}
	case kind == manage.Bool && value.Kind() != 't' && value.Kind() != 'f':
		err = errors.New("it must be true or false")
	default:
		texts = []string{string(value)}
	}
	return texts, err
}

func (p *params) parseQuery(query string, allowed []string) error {
	if len(allowed) == 0 && query != "" {
		return errors.New("this route takes no query") // a caller who writes ?grace=1h believes that it is applied
	}
	values, err := url.ParseQuery(query)
	if err != nil {
		return errors.New("the query has a bad percent-escape or a semicolon")
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		switch {
		case !slices.Contains(allowed, name):
			return fmt.Errorf("unknown parameter%s; this route takes %s",
				secret.Mention(name), strings.Join(allowed, ", "))
		case len(values[name]) > 1:
			return fmt.Errorf("the parameter %q is given twice", name)
		}
	}
	if values.Has("owner") && values.Get("owner") == "" {
		return errors.New(`the parameter "owner" is empty`) // ignoring it would show one customer everybody's keys
	}
	p.query, p.page = values, manage.ListOptions{
		Prefix: values.Get("prefix"), After: values.Get("after"), Owner: values.Get("owner"), Limit: defaultLimit,
	}
	if limit := values.Get("limit"); limit != "" {
		if p.page.Limit, err = strconv.Atoi(limit); err != nil || p.page.Limit < 1 || p.page.Limit > maxLimit {
			return fmt.Errorf(`the parameter "limit" must be a number from 1 to %d`, maxLimit)
		}
	}
	return nil
}
