package importfile

import (
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"encoding/csv"
	"encoding/hex"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

const foreignPrefix = "$foreign-sha256$"

const key = "shop_live_hunter2hunter2hunter2hunter2"

var (
	keySum = sha256.Sum256([]byte(key))
	keyHex = hex.EncodeToString(keySum[:])
)

// accountsOf returns a table's accounts without their line numbers.
func accountsOf(t *testing.T, text string) []manage.Account {
	t.Helper()
	source, err := CSV([]byte(text))
	if err != nil || len(source.Unsupported) > 0 {
		t.Fatalf("%q: got %v and %+v", text, err, source)
	}
	for i := range source.Accounts {
		source.Accounts[i].Line = 0
	}
	return source.Accounts
}

func TestCSVHoweverItIsSaved(t *testing.T) {
	clean := sample(t, "keys.csv")
	header, body, _ := strings.Cut(clean, "\n")
	rows, err := csv.NewReader(strings.NewReader(clean)).ReadAll()
	if err != nil {
		t.Fatal(err)
	}
	join := func(start, separator, end string) (text string) {
		for _, row := range rows {
			text += start + strings.Join(row, separator) + end + "\n"
		}
		return text
	}
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(join("", "\t", "\r"))
	if err != nil {
		t.Fatal(err)
	}
	want := accountsOf(t, clean)
	if len(want) != 5 {
		t.Fatalf("the sample has %d accounts, want 5", len(want))
	}
	for name, text := range map[string]string{
		"byte order mark":  "\ufeff" + clean,
		"CRLF":             strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":               strings.ReplaceAll(clean, "\n", "\r"),
		"no last newline":  strings.TrimSpace(clean),
		"UTF-16 with tabs": utf16,
		"semicolons":       join("", ";", ""),
		"sep line":         "sep=;\n" + join("", ";", ""),
		"all quoted":       join(`"`, `","`, `"`),
		"padded":           join(" ", "\u00a0 ;  ", " \u200b"),
		"empty columns":    join(";", ";", ";;"),
		"title":            "API keys,,,,,,\n\"Exported on Monday, by ops\"\n,,,,,,\n" + clean,
		"blank rows":       strings.ReplaceAll(clean, "\n", "\n\n,,,,,,\n \n"),
		"capitals":         strings.ToUpper(header) + "\n" + strings.NewReplacer("true", "TRUE", "false", "FALSE").Replace(body),
		"floats":           strings.NewReplacer("true", "1.0", "false", "0.0").Replace(clean),
		"NULLs":            strings.ReplaceAll(strings.ReplaceAll(clean, ",,", ",NULL,"), ",\n", ",\\N\n"),
		"joined exports":   clean + "\ufeff" + clean,
		"US dates":         strings.NewReplacer("2040-06-30T00:00:00Z", "6/30/2040 0:00", "2024-01-31", "1/31/2024").Replace(clean),
		"psql's table":     strings.Replace(join(" ", " | ", ""), "\n", "\n----+----\n", 1) + "(5 rows)\n",
	} {
		t.Run(name, func(t *testing.T) {
			if got := accountsOf(t, text); !reflect.DeepEqual(got, want) {
				t.Errorf("got %+v\nwant %+v", got, want)
			}
		})
	}
}

func TestCSVTakesNoDigestForAKey(t *testing.T) {
	long := sha512.Sum512([]byte(key))
	for _, cell := range []string{
		keyHex, strings.ToUpper(keyHex), `\x` + keyHex, hex.EncodeToString(long[:]), "sha512$$" + hex.EncodeToString(long[:]),
		base64.StdEncoding.EncodeToString(keySum[:]), base64.StdEncoding.EncodeToString(long[:]), shaHash, scramHash,
	} {
		for line, rows := range map[string]string{"line 2": "a," + cell, "line 3": "b," + key + "\na," + cell} {
			_, err := CSV([]byte("id,token\n" + rows))
			if err == nil || !strings.HasPrefix(err.Error(), line) || !strings.Contains(err.Error(), "plaintext") {
				t.Errorf("%q: got %v", rows, err)
			}
		}
		if a := accountsOf(t, "id,plaintext\na,"+cell)[0]; a.Plaintext != cell || !a.Foreign {
			t.Errorf("%s as plaintext: got %+v", cell, a)
		}
	}
}

func TestCSVSHA512Forms(t *testing.T) {
	sum := sha512.Sum512([]byte(key))
	digest := hex.EncodeToString(sum[:])
	for _, table := range []string{
		"sha512\na," + digest, "sha512\na,0x" + strings.ToUpper(digest), "sha512\na,sha512$$" + digest,
		"sha512\na," + base64.StdEncoding.EncodeToString(sum[:]), "hash\na,sha512$$" + digest,
	} {
		if hash := accountsOf(t, "id,"+table)[0].Hash; !hash.Foreign() || !hash.Verify([]byte(key)) {
			t.Errorf("%q does not verify its key", table)
		}
	}
}

func TestCSVWithTabs(t *testing.T) {
	for cells, want := range map[string][]string{
		`["r", "w"]` + "\t" + `a "b"\tc\\n\nd\e`: {"a sha1 (a \"b\"\tc\\n\nd\\e) [r w]"}, // mysql
		`"r,w"` + "\t\"a \"\"b\"\"\nc\\n\"":      {"a sha1 (a \"b\"\nc\\n) [r w]"},       // a spreadsheet
		"r\t\"x\nb\t" + shaHash + "\tw\ty\"":     {`a sha1 ("x) [r]`, `b sha1 (y") [w]`}, // two users' texts
	} {
		if got := outline(t, CSV, "id\thash\tscopes\tcomment\na\t"+shaHash+"\t"+cells); !slices.Equal(got, want) {
			t.Errorf("%q: got %q, want %q", cells, got, want)
		}
	}
}

func TestCSVDigestForms(t *testing.T) {
	for _, cell := range []string{
		keyHex, strings.ToUpper(keyHex), `\x` + keyHex, `\\x` + keyHex, "0x" + keyHex, "X'" + keyHex + "'",
		base64.StdEncoding.EncodeToString(keySum[:]), base64.RawURLEncoding.EncodeToString(keySum[:]),
	} {
		if hash := accountsOf(t, "id,sha256\na,"+cell)[0].Hash; !hash.Foreign() || !hash.Verify([]byte(key)) {
			t.Errorf("%s does not verify its key", cell)
		}
	}
}

func TestCSVMeaningOfRows(t *testing.T) {
	token := string(shadow.GenerateToken())
	for text, want := range map[string]string{
		"":                                     "",
		"id,token\n":                           "",
		"token,id\n" + key + ",a":              "a " + key,
		"id,token\na," + token:                 "a " + token,
		"id,token\na," + token + "x y":         "a is unsupported",
		"id,token\na,too-short":                "a is unsupported",
		"id,token\na,":                         "a is unsupported",
		"id,token\na:b," + key:                 "a:b is unsupported",
		"id,token\n" + key + ",acme":           "shop_liv… is unsupported",
		"id,hash\na," + shaHash:                "a sha1",
		"id,hash\na," + keyHex:                 "a is unsupported",
		"id,hash\na," + foreignPrefix + keyHex: "a foreign",
		"id,hash,owner\na," + shaHash + ",é\nb," + shaHash + ",E\u0301": "a sha1, b sha1, b is doubtful",
		"id,hash\na,!\na,!": "a is unsupported, a is repeated",

		"id;hash;scopes\na;" + shaHash + ";w,r r":                          "a sha1 [r w]",
		"id;hash;scopes\na;" + shaHash + ";{w,r,NULL}":                     "a sha1 [r w]",
		"id;hash;scopes\na;" + shaHash + `;"[""w"", ""r""]"`:               "a sha1 [r w]",
		"id;hash;scopes;disabled\na;" + shaHash + ";{};t":                  "a sha1 disabled",
		"id;hash;comment\na;" + shaHash + ";\"x\r\n\"\"y\"\"\"":            "a sha1 (x\n\"y\")",
		"id;hash;rate;cidrs\na;" + shaHash + ";100/M;{::1,10.0.0.0/8,::1}": "a sha1 at 100/m from [::1/128 10.0.0.0/8]",
	} {
		if got := strings.Join(outline(t, CSV, text), ", "); got != want {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}

func TestCSVErrorsNameTheCauseAndShowNoKey(t *testing.T) {
	with := func(column, cell string) string { return "id;hash;" + column + "\na;" + shaHash + ";" + cell }
	for text, want := range map[string]string{
		"a," + key:                                 "no header names an id column",
		"name,token\na," + key:                     "no header names an id column",
		"a," + key + "\nid,token":                  "line 1: this row is above the header, which is on line 2",
		"id,token,revoked_at":                      `line 1: column "revoked_at" is unknown`,
		"id," + key:                                "line 1: column 2 is unknown",
		"id,\x1b[2J":                               "line 1: column 2 is unknown",
		"id,token,Token":                           "line 1: two columns are named token",
		"i\x00d\x00":                               "line 1: it holds a NUL byte",
		"id,token,\na,," + key:                     "line 2: column 3 has a value but no name",
		"id,token,disabled\na," + key:              "line 2: the header has 3 cells and this row has 2",
		"id,token\na," + key + ",":                 "line 2: the header has 2 cells and this row has 3",
		"id,token\na,\"" + key + "\nb,c":           "line 2: a double quote",
		"id,token\n," + key:                        "line 2: an id cannot be empty",
		"id,token\nm\xfcller," + key:               "line 2: an id must be UTF-8",
		"id,token\n#a," + key:                      "line 2: the row starts with #",
		"id,token\n1.23457E+17," + key:             "line 2: id: a spreadsheet has turned it into a number",
		"id,token\na," + key + "\na,x" + key:       "line 3: line 2 has the same id",
		"id,token,sha256\na," + key + "," + keyHex: "line 2: fill only one",

		"id,sha256\na," + key:                                    "line 2: sha256: not a SHA-256 digest",
		"id,sha512\na," + keyHex:                                 "line 2: sha512: not a SHA-512 digest",
		"id,sha256\na," + keyHex[1:]:                             "line 2: sha256: not a SHA-256 digest",
		"id,sha256\na,\x9a\x01\xff":                              "line 2: sha256: it holds raw bytes",
		"id;sha256\na;7,84213E+63":                               "line 2: sha256: a spreadsheet has turned it into a number",
		"id,sha256\na,784213456789012" + strings.Repeat("0", 49): "line 2: sha256: a spreadsheet has turned it into a number",
		"id,token\na,1.23456789012346E+31":                       "line 2: token: a spreadsheet has turned it into a number",
		"id,token\na,shop_live_************hunter2":              "line 2: token: the key is masked",
		"id,token\na,'" + key:                                    "line 2: token: the key starts with a quote",

		with("expires", "01/02/2030"):              "line 2: expires: the date is ambiguous",
		with("expires", "1.2.2030 12:00"):          "line 2: expires: the date is ambiguous",
		with("expires", "1/31/30"):                 "line 2: expires: not a date",
		with("expires", "2030-02-30"):              "line 2: expires: not a date",
		with("expires", "2030-01-31 12:00:00 CST"): "line 2: expires: not a date",
		with("expires", key):                       "line 2: expires: not a date",
		with("expires", "47514"):                   "line 2: expires: this number is no Unix time",
		with("expires", "0"):                       "line 2: expires: zero could mean now or never",
		with("expires", "0001-01-01 00:00:00"):     "line 2: expires: a time outside the years",
		with("created", "01/02/2020"):              "line 2: created: the date is ambiguous",
		with("disabled", key):                      "line 2: disabled: not true or false",
		with("disabled", "2024-01-31"):             "line 2: disabled: not true or false",
		with("scopes", `"{""hunter2 only""}"`):     "line 2: scopes: a scope can hold only",
		with("rate", key):                          "line 2: rate: a rate is",
		with("cidrs", "192.0.2.1 "+key):            "line 2: cidrs: not an address",
		with("cidrs", "192.0.2.5/24"):              "line 2: cidrs: the range has host bits",
		with("comment", "hunter2\xfc"):             "line 2: comment: a comment must be UTF-8",
	} {
		if _, err := CSV([]byte(text)); err == nil || !strings.HasPrefix(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %v, want %q and no key", text, err, want)
		}
	}
}
