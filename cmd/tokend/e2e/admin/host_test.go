package admin

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// A host has a store with the issuer "shop", of the prefix "cust-" and the scopes read and write.
type host struct {
	*rig.Sandbox
	t           *testing.T
	token       string // the issuer's
	adminSocket string
}

func newHost(t *testing.T, issuerFlags ...string) *host {
	h := &host{Sandbox: rig.TestSandbox(t), t: t}
	h.adminSocket = filepath.Join(h.Dir, "admin.sock")
	h.token = h.run(append([]string{"create", "shop", "--issue-prefix", "cust-", "--issue-scope", "read,write", "--scheme", "sha256"}, issuerFlags...)...)
	return h
}

func (h *host) run(args ...string) string {
	h.t.Helper()
	out, err := h.Run("", args...)
	rig.Must(h.t, err)
	return out
}

func (h *host) adminCommand(flags ...string) *exec.Cmd {
	return h.Command(append([]string{"admin", "--admin-socket", h.adminSocket}, flags...)...)
}

// start runs cmd until the test ends, and returns once it listens.
func (h *host) start(name string, cmd *exec.Cmd, network, address string) *rig.Process {
	h.t.Helper()
	p, err := rig.Start(cmd, filepath.Join(h.Dir, name+".log"))
	rig.Must(h.t, err)
	h.t.Cleanup(func() { _ = p.Stop() }) // a test that cares how it ends has asked
	rig.Must(h.t, p.WaitListening(network, address))
	return p
}

func (h *host) startAdmin(flags ...string) *rig.Process {
	h.t.Helper()
	return h.start("admin", h.adminCommand(flags...), "unix", h.adminSocket)
}

func (h *host) startDaemon() *rig.Process {
	h.t.Helper()
	return h.start("daemon", h.Command("serve"), "unix", h.Socket)
}

func (h *host) issuerOver(c *client.Client) *client.Admin {
	h.t.Cleanup(c.Close)
	return client.NewAdmin(c, h.token)
}

func (h *host) issuer() *client.Admin { return h.issuerOver(client.New(h.adminSocket)) }
