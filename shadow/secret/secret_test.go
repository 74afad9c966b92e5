package secret

import (
	"strings"
	"testing"
)

func TestWhatMayBeShown(t *testing.T) {
	token := string(Generate())
	const foreign, longName = "sk_live_0123456789abcdef", "tkd_nightly-backup-of-mail"
	for _, c := range []struct{ got, want string }{
		{Redact("see " + token + " here"), "see tkd_… here"},
		{Redact(token[:40]), "tkd_…"},
		{Redact(token[:16]), token[:16]},
		{RedactStored("my " + token), "my tkd_…"},
		{RedactStored(longName), longName},
		{Quote("a\n" + token), `"a\ntkd_…"`},
		{Quote(foreign), `"` + foreign + `"`},
		{Shorten(strings.Repeat("a", 300)), strings.Repeat("a", MaxIDLen) + "…"},
		{QuoteUnknown("root@pam!backup"), `"root@pam!backup"`},
		{QuoteUnknown(foreign), `"sk_liv…"`},
		{QuoteUnknown(token), `"tkd_…"`},
		{Mention("scope[]"), ` "scope[]"`},
		{Mention(foreign[:MinTokenLen]), ""},
		{Mention("p@ss!word"), ""},
		{Mention(""), ""},
	} {
		if c.got != c.want {
			t.Errorf("got %q, want %q", c.got, c.want)
		}
	}
}
