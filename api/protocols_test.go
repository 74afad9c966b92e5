package api_test

import (
	"fmt"
	"io"
	"net"
	"path/filepath"
	"testing"
	"time"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

func readAll(t *testing.T, c net.Conn) string {
	t.Helper()
	must(t, c.SetReadDeadline(time.Now().Add(time.Minute)))
	reply, err := io.ReadAll(c)
	must(t, err)
	return string(reply)
}

func TestSaslauthdSaysNoOnlyWhereRetryingCannotHelp(t *testing.T) {
	d := newDaemon(t)
	smtp := []string{"smtp"}
	token := d.Create("ann", "smtp")
	realmOnly := d.Create("@example.org", "smtp")
	limited := d.Put(shadow.Token{ID: "limited", Scopes: smtp, Rate: shadow.Rate{Requests: 1, Per: 24 * time.Hour}}, "")
	d.Put(shadow.Token{ID: "bob", Scopes: smtp}, "short")
	mux := filepath.Join(d.Dir, "mux")
	d.serve(api.Config{SaslauthdSocket: mux, Verifier: verifycache.Options{GuessRate: 1}})
	const temporary = ""
	want := func(reply, login, password, realm string) {
		t.Helper()
		if got := exchangeAll(t, mux, counted(login, password, "smtp", realm)); got != counted(reply) {
			t.Errorf("%q in %q: got %q, want %q", login, realm, got, reply)
		}
	}

	want("OK", "ann", token, "")
	want("NO invalid", "ann", "wrong", "")
	want("NO invalid", "", token, "")
	want("NO invalid", "", realmOnly, "example.org")

	want("OK", "limited", limited, "")
	want(temporary, "limited", limited, "")

	for guess := 0; exchangeAll(t, mux, counted("bob", fmt.Sprint("guess", guess), "smtp", "")) != counted(temporary); guess++ {
		if guess == 1000 {
			t.Fatal("a spent guess budget is no temporary failure")
		}
	}
	must(t, d.Write("{"))
	want(temporary, "ann", token, "")
}
