package admin

import (
	"strings"
	"testing"
)

// FuzzParse puts a secret between two pieces of a body or query. No error may quote it.
func FuzzParse(f *testing.F) {
	const secret = "sk_live_0123456789ab"
	for _, name := range append([]string{"grace", "disabled"}, routes["/v1/tokens"]["POST"].fields...) {
		f.Add(`{"`+name+`": "`, `"}`)
		f.Add(`{"`+name+`": ["`, `"]}`)
		f.Add(`{"`+name+`": {"`, `": }}`)
	}
	f.Add(`{"`, `": null}`)
	f.Add("limit=", "&after=%2F")
	f.Fuzz(func(t *testing.T, before, after string) {
		text := before + secret + after
		var errs []error
		for _, operations := range routes {
			for _, op := range operations {
				errs = append(errs, new(params).parseQuery(text, op.query), new(params).parseBody([]byte(text), op.fields))
			}
		}
		for _, err := range errs {
			if err != nil && strings.Contains(err.Error(), secret) {
				t.Errorf("%q gives %v", text, err)
			}
		}
	})
}
