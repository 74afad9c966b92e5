package crypt

import (
	"regexp"
	"runtime"
	"strings"
	"testing"
)

// Well-formed endings, for tests that vary what comes before.
var (
	zeros32    = strings.Repeat("A", 43)
	argon2Tail = "$c29tZXNhbHQ$" + zeros32
	cryptTail  = "$salt$" + strings.Repeat(".", 43)
	md5Tail    = "$" + strings.Repeat(".", 22)
	bcryptTail = "$" + strings.Repeat(".", 53)
	scramTail  = ":c2FsdA==$" + zeros32 + "=:" + zeros32 + "="
)

var refusals = []struct{ text, cause string }{
	{"", "empty"},
	{"hunter2", "not a hash"},
	{"{PLAIN}hunter2", "not a hash"},
	{"md5" + strings.Repeat("a", 32), "not a hash"},
	{"rqXexS6ZhobKA", "DES"},
	{"$2x$05" + bcryptTail, "$2x$"},
	{"$2c$05" + bcryptTail, "not a hash"},
	{"$2y$03" + bcryptTail, "04 or more"},
	{"$2y$+5" + bcryptTail, "two digits"},
	{"$2y$18" + bcryptTail, "ceiling"},
	{"$argon2d$v=19$m=8,t=1,p=1" + argon2Tail, "not a hash"},
	{"$argon2i$m=8,t=1,p=1" + argon2Tail, "version"},
	{"$argon2id$v=16$m=8,t=1,p=1" + argon2Tail, "version"},
	{"$argon2id$v=19$m=8,t=0,p=1" + argon2Tail, "form"},
	{"$argon2id$v=19$m=8,t=1" + argon2Tail, "form"},
	{"$argon2id$v=19$m=08,t=1,p=1" + argon2Tail, "form"},
	{"$argon2id$v=19$m=8,t=1,p=1,m=9" + argon2Tail, "form"},
	{"$argon2id$v=19$m=8,t=1,p=1," + argon2Tail, "form"},
	{"$argon2id$v=19$m=4294967304,t=1,p=1" + argon2Tail, "form"},
	{"$argon2id$v=19$m=15,t=1,p=2" + argon2Tail, "8 KiB a thread"},
	{"$argon2id$v=19$m=4096,t=1,p=257" + argon2Tail, "threads"},
	{"$argon2id$v=19$m=8,t=257,p=1" + argon2Tail, "passes"},
	{"$argon2id$v=19$m=262145,t=1,p=1" + argon2Tail, "256 MiB"},
	{"$argon2id$v=19$m=262144,t=17,p=1" + argon2Tail, "4 GiB"},
	{"$argon2id$v=19$m=8,t=1,p=1$c2FsdA$" + zeros32, "salt"},
	{"$argon2id$v=19$m=8,t=1,p=1" + argon2Tail[:len(argon2Tail)-4], "digest"},
	{"$argon2id$v=19$m=8,t=1,p=1" + argon2Tail[:len(argon2Tail)-1] + "B", "digest"},
	{"$y$jET" + cryptTail, "256 MiB"},
	{"$y$jzz" + cryptTail, "only N"},
	{"$y$j.." + cryptTail, "only N"},
	{"$y$j9T/z" + cryptTail, "flavour"},
	{"$y$.9T" + cryptTail, "flavour"},
	{"$y$j9T$zz$" + strings.Repeat(".", 43), "salt"},
	{"$5$rounds=999" + cryptTail, "rounds"},
	{"$5$rounds=01000" + cryptTail, "rounds"},
	{"$5$rounds=1000001" + cryptTail, "ceiling"},
	{"$5$rounds=" + cryptTail, "rounds"},
	{"$5$seventeen-letters" + cryptTail[5:], "salt"},
	{"$6" + cryptTail, "digest"},
	{"$1$ninechars" + md5Tail, "salt"},
	{"$apr1$a\nb" + md5Tail, "salt"},
	{"$sha256$" + strings.Repeat("A", 64), "digest"},
	{"{SHA}" + zeros32 + "=", "digest"},
	{"{SSHA}" + strings.Repeat("A", 27) + "=", "digest"},
	{"SCRAM-SHA-256$0" + scramTail, "rounds"},
	{"SCRAM-SHA-256$1000001" + scramTail, "ceiling"},
	{"SCRAM-SHA-256$4096:" + scramTail[9:], "salt"},
	{"SCRAM-SHA-512$4096" + scramTail, "digest"},
}

func TestParseNamesTheCause(t *testing.T) {
	for _, r := range refusals {
		h, err := Parse(r.text)
		if err == nil || !strings.Contains(err.Error(), r.cause) || h != (Hash{}) {
			t.Errorf("Parse(%q): got error %v, want one about %q", r.text, err, r.cause)
		} else if r.text != "" && strings.Contains(err.Error(), r.text[len(r.text)-7:]) {
			t.Errorf("Parse(%q): the error quotes the text: %v", r.text, err)
		}
	}
}

var costCases = []struct {
	text      string
	memoryMiB int64
	weak      bool
}{
	{"$argon2id$v=19$m=262144,t=16,p=64" + argon2Tail, 256, false},
	{"$argon2id$v=19$m=65536,p=4,t=3" + argon2Tail, 64, false},
	{"$argon2id$v=19$m=7168,t=5,p=1" + argon2Tail, 7, false},
	{"$argon2i$v=19$m=7168,t=4,p=1" + argon2Tail, 7, true},
	{"$y$jDT" + cryptTail, 256, false},
	{"$y$j9T" + cryptTail, 16, false},
	{"$y$j75" + cryptTail, 1, true},
	{"$2a$17" + bcryptTail, 0, false},
	{"$2b$10" + bcryptTail, 0, false},
	{"$2y$09" + bcryptTail, 0, true},
	{"$5$rounds=1000000" + cryptTail, 0, false},
	{"$5$rounds=99999" + cryptTail, 0, true},
	{"$5" + cryptTail, 0, true},
	{"$1$" + md5Tail, 0, true},
	{"$apr1$salt" + md5Tail, 0, true},
	{"{SHA}" + strings.Repeat("A", 27) + "=", 0, true},
	{"{SSHA}" + zeros32 + "=", 0, true},
	{"SCRAM-SHA-256$100000" + scramTail, 0, false},
	{"SCRAM-SHA-256$4096" + scramTail, 0, true},
	{"$sha256$" + strings.Repeat("0", 64), 0, false},
}

func TestRatings(t *testing.T) {
	for _, r := range costCases {
		if h := mustParse(t, r.text); h.Memory() <= 0 || h.Memory()>>20 != r.memoryMiB || h.Weak() != r.weak {
			t.Errorf("%s: %d bytes, weak %v; want %d MiB, weak %v", r.text, h.Memory(), h.Weak(), r.memoryMiB, r.weak)
		}
	}
}

func TestParseDoesNotAllocate(t *testing.T) {
	for _, r := range costCases {
		if n := testing.AllocsPerRun(10, func() { mustParse(t, r.text) }); n != 0 {
			t.Errorf("%s: %v allocations", r.text, n)
		}
	}
}

// slow matches the costs that parse but would take a fuzzer too long to verify.
var slow = regexp.MustCompile(`^(\$2.\$(0[7-9]|1)|\$[56]\$rounds=\d{5}|SCRAM-SHA-\d+\$\d{5}|\$argon2.*t=\d\d)`)

func FuzzParse(f *testing.F) {
	for _, s := range samples(f) {
		f.Add(s.Hash, []byte(s.Secret))
	}
	for _, r := range refusals {
		f.Add(r.text, []byte("secret"))
	}
	for _, r := range costCases {
		f.Add(r.text, []byte("secret"))
	}
	f.Add("$argon2id$v=19$m=8,t=1,p=1"+argon2Tail, []byte("secret"))
	f.Fuzz(func(t *testing.T, text string, secret []byte) {
		h, err := Parse(text)
		if err != nil {
			if h != (Hash{}) || len(err.Error()) > 200 {
				t.Fatalf("got %q with the error %v", h.Text(), err)
			}
			return
		}
		if h.Text() != text || h.Memory() > maxMemory+workingMemory {
			t.Fatalf("got %q, which needs %d bytes", h.Text(), h.Memory())
		}
		if h.Memory() > 2<<20 || slow.MatchString(text) {
			return
		}
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		h.Verify(secret)
		runtime.ReadMemStats(&after)
		// The allowance is for garbage: SHA-crypt drops a digest on each round.
		if used := int64(after.TotalAlloc - before.TotalAlloc); used > h.Memory()+2<<20 {
			t.Fatalf("Verify allocated %d bytes, and Memory says %d", used, h.Memory())
		}
		if h.Verify([]byte(text)) {
			t.Fatal("the hash is its own secret")
		}
	})
}
