package admin

import (
	"net/http"
	"strings"
	"testing"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func TestTheManualsStepsForALeakedToken(t *testing.T) {
	needs(t, "jq")
	const page = "incident.md"
	h := newHost(t)
	h.startAdmin()
	h.StartDaemon()
	h.Must("owner", "set", "cust-ada")
	create := func(id string) string {
		made, err := h.issuer().Create(t.Context(), id, client.TokenFields{})
		rig.Must(t, err)
		return made.Secret
	}
	leaked, untouched := create("cust-ada/ci"), h.Must("create", "untouched")
	create("cust-with a space")
	h.Must("set", "cust-ada/ci", "--owner", "cust-ada")
	h.WriteFile("leaked.txt", leaked+"\n")

	out := strings.Join(strings.Fields(h.runManual(page, "leaked.txt", "--owner cust-ada", "xargs")), " ")
	for _, part := range []string{
		"owner cust-ada", "created by issuer shop", "issuer shop create cust-ada/ci added", "deleted: cust-ada/ci",
	} {
		if !strings.Contains(out, part) {
			t.Errorf("the output lacks %q:\n%s", part, out)
		}
	}
	if shown := h.Must("show", "cust-with a space"); !strings.Contains(shown, "disabled") {
		t.Errorf("what the issuer made is still:\n%s", shown)
	}
	h.WantVerdict(leaked, http.StatusUnauthorized)
	h.WantVerdict(untouched, http.StatusOK)
}
