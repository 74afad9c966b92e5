package verifycache

import (
	"bytes"
	"reflect"
	"strings"
	"testing"
)

func TestTagsTellIDAndSecretApart(t *testing.T) {
	tagger, seen := newTagger(), make(map[tag]bool)
	long := strings.Repeat("x", 300)
	for _, c := range [][2]string{{"ab", "c"}, {"a", "bc"}, {"abc", ""}, {"", "abc"}, {"", "\x02abc"}, {long, "a"}, {long[:44], long[44:] + "a"}} {
		got := tagger.tag(c[0], []byte(c[1]))
		equal(t, "the same tag again", tagger.tag(c[0], []byte(c[1])), got)
		equal(t, "tag seen before", seen[got], false)
		seen[got] = true
	}
}

// holds reports whether text can be reached from v, spare capacity included.
func holds(v reflect.Value, text string, seen map[uintptr]bool) bool {
	switch v.Kind() {
	case reflect.String:
		return strings.Contains(v.String(), text)
	case reflect.Pointer:
		if v.IsNil() || seen[v.Pointer()] {
			return false
		}
		seen[v.Pointer()] = true
		return holds(v.Elem(), text, seen)
	case reflect.Interface:
		return holds(v.Elem(), text, seen)
	case reflect.Struct:
		for i := range v.NumField() {
			if holds(v.Field(i), text, seen) {
				return true
			}
		}
	case reflect.Slice:
		return v.Type().Elem().Kind() == reflect.Uint8 && bytes.Contains(v.Slice(0, v.Cap()).Bytes(), []byte(text))
	case reflect.Array:
		return v.Type().Elem().Kind() == reflect.Uint8 && v.CanAddr() && bytes.Contains(v.Bytes(), []byte(text))
	}
	return false
}

func TestPooledMACKeepsNoSecret(t *testing.T) {
	const mark = "hunter2"
	long := strings.Repeat(mark, 10)
	for _, c := range [][2]string{{"mail", mark}, {"mail", long}, {long, "pasted as the id"}} {
		mac := newTagger().macs.Get().(*keyedMAC)
		for use := range 2 {
			mac.tag(c[0], []byte(c[1]))
			if holds(reflect.ValueOf(mac), mark, map[uintptr]bool{}) {
				t.Errorf("use %d with %q left it in the MAC", use, c)
			}
		}
		mac.Write([]byte(mark))
		equal(t, "a secret that is being hashed is found", holds(reflect.ValueOf(mac), mark, map[uintptr]bool{}), true)
	}
}
