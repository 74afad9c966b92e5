package admin

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func TestIssuedTokensNeedAScopeAfterTheirIssuerIsGone(t *testing.T) {
	for name, command := range map[string]func(*host) *exec.Cmd{
		"delete": func(h *host) *exec.Cmd { return h.Command("delete", "shop") },
		"edit": func(h *host) *exec.Cmd {
			cmd := h.Command("edit")
			cmd.Env = append(cmd.Env, `EDITOR=sed -i s/\"cust-\"/\"shop-\"/`)
			return cmd
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			h.startAdmin()
			h.StartDaemon()
			key, err := h.issuer().Create(t.Context(), "", client.TokenFields{Scopes: []string{"read"}})
			rig.Must(t, err)
			if o := rig.OutcomeOf(command(h)); o.Code != 0 || !strings.Contains(o.Stderr, `leaves 1 token under the prefix "cust-"`) {
				t.Errorf("got %+v", o)
			}
			h.WantVerdict(key.Secret, 403)
			h.MustWith(key.Secret, "verify", "--scope", "read")
			h.Must("check")
			h.Must("delete", "prefix:cust-")
			h.WantVerdict(key.Secret, 200)
		})
	}
}
