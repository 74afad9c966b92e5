package admin

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// A host has a store with the issuer "shop", of the prefix "cust-" and the scopes read and write.
type host struct {
	*rig.Host
	token       string // the issuer's
	adminSocket string
}

func newHost(t *testing.T, issuerFlags ...string) *host {
	h := &host{Host: rig.NewHost(t)}
	h.adminSocket = filepath.Join(h.Dir, "admin.sock")
	h.token = h.Must(append([]string{"create", "shop", "--issue-prefix", "cust-", "--issue-scope", "read,write", "--scheme", "sha256"}, issuerFlags...)...)
	return h
}

func (h *host) adminCommand(flags ...string) *exec.Cmd {
	return h.Command(append([]string{"admin", "--admin-socket", h.adminSocket}, flags...)...)
}

func (h *host) startAdmin(flags ...string) *rig.Process {
	h.T.Helper()
	return h.StartListening("admin", h.adminCommand(flags...), "unix", h.adminSocket)
}

func (h *host) issuerOver(c *client.Client) *client.Admin {
	h.T.Cleanup(c.Close)
	return client.NewAdmin(c, h.token)
}

func (h *host) issuer() *client.Admin { return h.issuerOver(client.New(h.adminSocket)) }
