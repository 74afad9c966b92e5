package manual

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
)

// A Report is what a verb prints under --json.
type Report struct {
	Summary string
	Fields  []Item
}

// ReportOf lists the JSON fields of the struct T, in order and each with its
// type. A nested field is named as in jq: "cache.hits", "previous[].until".
// It fails unless meanings explains exactly those fields.
func ReportOf[T any](meanings map[string]string) (Report, error) {
	t := reflect.TypeFor[T]()
	fields, unused := fieldsOf(t, ""), maps.Clone(meanings)
	for i, f := range fields {
		if meanings[f.Name] == "" {
			return Report{}, fmt.Errorf("the manual does not explain the field %s of %s", f.Name, t)
		}
		fields[i].Meaning += ": " + meanings[f.Name] + "."
		delete(unused, f.Name)
	}
	if len(unused) > 0 {
		return Report{}, fmt.Errorf("the manual explains %s, which %s does not have", slices.Sorted(maps.Keys(unused)), t)
	}
	return Report{"With `--json` it prints an object:", fields}, nil
}

// fieldsOf gives each field its type as its meaning.
func fieldsOf(t reflect.Type, prefix string) (fields []Item) {
	for f := range t.Fields() {
		name, options, _ := strings.Cut(f.Tag.Get("json"), ",")
		switch {
		case f.Anonymous && name == "":
			fields = append(fields, fieldsOf(f.Type, prefix)...)
			continue
		case !f.IsExported() || name == "-":
			continue
		case name == "":
			name = f.Name
		}
		kind := jsonType(f.Type)
		if strings.Contains(options, "omit") {
			kind += ", or absent"
		}
		fields = append(fields, Item{prefix + name, strings.ToUpper(kind[:1]) + kind[1:]})
		switch jsonType(f.Type) {
		case "object":
			fields = append(fields, fieldsOf(f.Type, prefix+name+".")...)
		case "array of objects":
			fields = append(fields, fieldsOf(f.Type.Elem(), prefix+name+"[].")...)
		}
	}
	return fields
}

func jsonType(t reflect.Type) string {
	switch t {
	case reflect.TypeFor[time.Time]():
		return "time"
	case reflect.TypeFor[jsontext.Value]():
		return "object or null"
	}
	switch t.Kind() {
	case reflect.Pointer:
		return jsonType(t.Elem()) + " or null"
	case reflect.Slice:
		return "array of " + jsonType(t.Elem()) + "s"
	case reflect.Struct:
		return "object"
	case reflect.Bool:
		return "boolean"
	case reflect.String:
		return "string"
	}
	return "number"
}
