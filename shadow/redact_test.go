package shadow_test

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/tokend/tokend/shadow"
)

func TestHashesAreNeverPrinted(t *testing.T) {
	snapshot := parse(t, file(`"a": `+plain))
	e := snapshot.ByID("a")
	token := e.Token()
	var out strings.Builder
	for _, value := range []any{token.Current.Hash, &token.Current.Hash, token.Current, token, e, shadow.Change{Old: e, New: e}, snapshot, snapshot.Draft(), shadow.Status{LastGood: snapshot}} {
		for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d"} {
			fmt.Fprintf(&out, verb+"\n", value)
		}
		slog.New(slog.NewTextHandler(&out, nil)).Info("", "value", value)
		slog.New(slog.NewJSONHandler(&out, nil)).Info("", "value", value)
	}
	for line := range strings.Lines(out.String()) {
		if strings.Contains(line, "W6ph5") || strings.Contains(line, fmt.Sprintf("%x", "W6ph5")) {
			t.Errorf("a hash is printed: %s", line)
		}
	}
	if got := fmt.Sprint(token.Current.Hash, e); got != `[sha1 hash] entry "a"` {
		t.Errorf("got %s", got)
	}
}

func TestTokenInAnyFieldIsNotLogged(t *testing.T) {
	for _, member := range []string{
		`"T": {}`, `"T": ` + plain, `"my T too": ` + plain, `"x": {"hash": "SHA1", "scopes": ["read", "a:T"]}`, `"x": {"hash": "SHA1", "scopes": ["T !"]}`,
		`"x": {"hash": "T"}`, `"x": {"T": 1}`, `"x": {"hash": "SHA1", "comment": "T", "rate": "T"}`, `"x": {"hash": "SHA1", "cidrs": ["T"]}`,
		`"T": ` + holdsKey1 + `, "x": ` + holdsKey1,
	} {
		var log logbook
		before := file(`"x": ` + plain)
		path := saved(t, before)
		store := openUnwatched(t, path, log.options())
		for _, text := range []string{strings.ReplaceAll(file(member), "T", ciToken), before} {
			log.take()
			replaceFile(t, path, text)
			store.Reload()
			if lines := log.take(); !strings.Contains(lines, `msg="token `) || strings.Contains(lines, ciToken[17:30]) {
				t.Errorf("%s: the log has\n%s", member, lines)
			}
		}
	}
}
