package importfile

import (
	"runtime"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

func FuzzHtpasswd(f *testing.F) {
	fuzz(f, Htpasswd, sample(f, "htpasswd"), "a:rqXexS6ZhobKA\r\n", "\xff\xfea\x00:\x00!\x00")
}

func FuzzPgBouncer(f *testing.F) {
	fuzz(f, PgBouncer, sample(f, "userlist.txt"), `"a""" """"`+"\n"+`"a""" "md5`+strings.Repeat("0", 32)+`"`)
}

func FuzzDovecot(f *testing.F) {
	fuzz(f, Dovecot, sample(f, "dovecot-users"), "a:{plain}x::::::fail allow_nets=local,::1 \x1b=\n:b\n")
}

func FuzzKafka(f *testing.F) {
	fuzz(f, Kafka, sample(f, "kafka-scram.txt"), "a "+kafka256+"\na "+kafka512)
}

func FuzzProxmox(f *testing.F) {
	fuzz(f, withUserCfg(sample(f, "proxmox-backup/user.cfg")), sample(f, "proxmox-backup/token.shadow"), "null", `{"a": "b", "c": 1}`)
}

func FuzzUserCfg(f *testing.F) {
	fuzz(f, withTokens(sample(f, "proxmox-backup/token.shadow")), sample(f, "proxmox-backup/user.cfg"), "#user: a\n\tenable no")
}

func FuzzCSV(f *testing.F) {
	fuzz(f, CSV, sample(f, "keys.csv"),
		"Keys\nsep=;\nID;Hash;Rate;CIDRs;Expires\r\na;"+shaHash+";5/s;{::1,192.0.2.0/24};1/31/2030 3:04 PM\r\n",
		" id | sha256 | expires | scopes\n----+----\n a | "+key32+" | 2030-01-31 12:00:00+00 | ['a']\n(1 row)\n",
		"id\tsha512\tmeta\tcreated\na\tsha512$$"+strings.Repeat("0f", 64)+"\t"+`{"a":"\\n"}`+"\t2020-01-31\n",
		"id\ttoken\texpires\n\"a\"\t"+key+"\t1893456000\n")
}

// fuzz checks that read allocates in proportion to its input, that what it
// says is safe on a terminal, and that the store can hold what it returns.
func fuzz(f *testing.F, read reader, seeds ...string) {
	for _, seed := range seeds {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		source, err := read(data)
		runtime.ReadMemStats(&after)
		if used := after.TotalAlloc - before.TotalAlloc; used > 1<<20+500*uint64(len(data)) {
			t.Fatalf("allocated %d bytes for %d", used, len(data))
		}
		if err != nil {
			checkPrintable(t, err.Error())
			return
		}

		seen := make(map[string]bool)
		for _, r := range source.Unsupported {
			checkPrintable(t, r.String())
			seen[r.ID] = !strings.HasSuffix(r.ID, "…")
		}
		for _, a := range source.Accounts {
			hasHash, hasPlaintext := a.Hash != shadow.Hash{}, secret.Check([]byte(a.Plaintext)) == nil
			_, timeErr := time.Parse(time.RFC3339, a.Expires.Format(time.RFC3339))
			if seen[a.ID] || shadow.CheckID(a.ID) != nil || hasHash == hasPlaintext || a.Hash.TokenOnly() || !utf8.ValidString(a.Comment) || timeErr != nil {
				t.Fatalf("the store cannot hold %+v", a)
			}
			seen[a.ID] = true
		}
	})
}

func checkPrintable(t *testing.T, message string) {
	if !utf8.ValidString(message) || strings.ContainsFunc(message, unicode.IsControl) {
		t.Fatalf("unsafe on a terminal: %q", message)
	}
}
