package secret

import (
	"bytes"
	"regexp"
	"strings"
	"testing"
	"testing/cryptotest"
)

var grammar = regexp.MustCompile(`^tkd_([0-9A-Za-z]{12})_[0-9A-Za-z]{49}$`)

// The checksums of these come from Python's zlib.crc32.
var vectors = []string{
	"tkd_0123456789AB_CDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrs0eKLhV", // 0x2384c3bd
	"tkd_zzzzzzzzzzzz_zzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzz0ZdDkI", // 0x1f620c62
	"tkd_000000000000_000000000000000000000000000000000000000071700bPTp", // 0x00880c75, padded twice
}

func TestKnownChecksums(t *testing.T) {
	for _, text := range vectors {
		if key, ok := Key([]byte(text)); !ok || string(key) != text[4:16] {
			t.Errorf("Key(%s) = %q, %v", text, key, ok)
		}
	}
}

func TestEveryWrongByteIsCaught(t *testing.T) {
	for i := range len(vectors[0]) {
		for b := range 256 {
			text := []byte(vectors[0])
			if text[i] == byte(b) {
				continue
			}
			text[i] = byte(b)
			if _, ok := Key(text); ok || Shaped(text) != grammar.Match(text) {
				t.Fatalf("%q: Key says %v and Shaped %v", text, ok, Shaped(text))
			}
		}
	}
}

func TestValidKey(t *testing.T) {
	for key, want := range map[string]bool{
		"0123456789Az": true, "": false, "0123456789A": false, "0123456789ABC": false, "0123456789A_": false, "0123456789é": false,
	} {
		if ValidKey(key) != want {
			t.Errorf("ValidKey(%q) = %v", key, !want)
		}
	}
}

func TestGenerateIsWellFormedAndUniform(t *testing.T) {
	cryptotest.SetGlobalRandom(t, 1) // so that chance cannot fail the test
	const tokens = 50_000
	var counts [secretEnd][base]float64
	for range tokens {
		text := Generate()
		if _, ok := Key(text); !ok || !grammar.Match(text) {
			t.Fatalf("generated %q", text)
		}
		for i := len(Prefix); i < secretEnd; i++ {
			if i != keyEnd {
				counts[i][strings.IndexByte(alphabet, text[i])]++
			}
		}
	}

	// With 61 degrees of freedom, chance passes 130 less than once in a million.
	// Taking a byte modulo 62 would score about 390.
	const expected, limit = float64(tokens) / float64(base), 130
	for i := len(Prefix); i < secretEnd; i++ {
		chiSquared := 0.0
		for _, n := range counts[i] {
			chiSquared += (n - expected) * (n - expected) / expected
		}
		if i != keyEnd && chiSquared > limit {
			t.Errorf("character %d is biased: chi-squared is %.0f", i, chiSquared)
		}
	}
}

func FuzzKey(f *testing.F) {
	for _, text := range vectors {
		for _, seed := range []string{text, text[:length-1], text + "0", text + "\n", strings.ToUpper(text), text[:length-1] + "x"} {
			f.Add([]byte(seed))
		}
	}
	f.Add([]byte{})
	f.Fuzz(func(t *testing.T, text []byte) {
		key, ok := Key(text)
		match := grammar.FindSubmatch(text)
		if Shaped(text) != (match != nil) || ok && (match == nil || !bytes.Equal(key, match[1])) {
			t.Fatalf("Shaped says %v, Key %q and the grammar %q", Shaped(text), key, match)
		}
		if match == nil {
			return
		}
		check := checksum(text[:secretEnd])
		fixed := append(text[:secretEnd:secretEnd], check[:]...)
		if _, fixedOK := Key(fixed); !fixedOK || ok != bytes.Equal(text, fixed) {
			t.Fatalf("Key says %v, and %v with the correct checksum", ok, fixedOK)
		}
	})
}

func TestKeyDoesNotAllocate(t *testing.T) {
	for _, text := range [][]byte{[]byte(vectors[0]), bytes.Repeat([]byte(Prefix), 1<<16)} {
		if allocations := testing.AllocsPerRun(100, func() { Key(text) }); allocations > 0 {
			t.Errorf("%v allocations for %d bytes", allocations, len(text))
		}
	}
}
