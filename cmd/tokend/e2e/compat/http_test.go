//go:build integration

package compat

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// Other tests show that each server does what its OpenAPI file says.
func TestRoutesHeadersAndFieldsRemain(t *testing.T) {
	for _, file := range []string{"api/openapi.yaml", "api/admin/openapi.yaml"} {
		released, current := namesIn(t, filepath.Join(latest.source, file)), namesIn(t, filepath.Join(root, file))
		if len(released) < 50 {
			t.Fatalf("found only %d names in the released %s", len(released), file)
		}
		for name := range released {
			if !current[name] {
				t.Errorf("%s no longer has %s", file, name)
			}
		}
	}
}

// namesIn returns each route, parameter, status, header and field of an OpenAPI file.
func namesIn(t *testing.T, path string) map[string]bool {
	doc, err := openapi3.NewLoader().LoadFromFile(path)
	rig.Must(t, err)
	names := make(map[string]bool)
	var addFields func(string, *openapi3.SchemaRef)
	addFields = func(parent string, schema *openapi3.SchemaRef) {
		if schema == nil {
			return
		}
		for name, field := range schema.Value.Properties {
			names[parent+"."+name] = true
			addFields(parent+"."+name, field)
		}
		for _, parts := range []openapi3.SchemaRefs{schema.Value.AllOf, schema.Value.OneOf, schema.Value.AnyOf, {schema.Value.Items}} {
			for _, part := range parts {
				addFields(parent, part)
			}
		}
	}
	for path, item := range doc.Paths.Map() {
		for method, operation := range item.Operations() {
			route := method + " " + path
			for _, parameter := range append(operation.Parameters, item.Parameters...) {
				names[route+" "+parameter.Value.Name] = true
			}
			if body := operation.RequestBody; body != nil {
				for _, content := range body.Value.Content {
					addFields(route+" body", content.Schema)
				}
			}
			for status, response := range operation.Responses.Map() {
				reply := fmt.Sprint(route, " ", status)
				names[reply] = true
				for header := range response.Value.Headers {
					names[reply+" "+header] = true
				}
				for _, content := range response.Value.Content {
					addFields(reply, content.Schema)
				}
			}
		}
	}
	return names
}
