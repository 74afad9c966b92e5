//go:build integration

package fleet

import (
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

const shopKey = "shop_live_3f9a1c0e7b5d48a2a6c4e8f0b1d3579a"

func (h *host) importKey(flags ...string) string {
	h.T.Helper()
	return h.MustWith("id,token\nshop,"+shopKey+"\n", append([]string{"import", "-", "--from", "csv"}, flags...)...)
}

func (h *host) wantIn(text string, parts ...string) {
	h.T.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			h.T.Errorf("on %s, %q is missing from:\n%s", h.name, part, text)
		}
	}
}

func TestRevokedStaysRevokedOnEveryHost(t *testing.T) {
	t.Parallel()
	etcd, a, b, late := startEtcd(t), newHost(t, "a"), newHost(t, "b"), newHost(t, "late")
	early := a.create("early")
	a.importKey()
	backup := a.WriteFile("backup", a.text())
	a.Must("delete", "early")
	a.enter("init", etcd.URLs())
	b.enter("join", etcd.URLs())
	b.Must("delete", "shop", "--wait=1m")
	late.enter("join", etcd.URLs())

	want := a.Must("history", "--json")
	for _, h := range []*host{a, b, late} {
		if got := h.Must("history", "--json"); got != want || strings.Count(got, `"verb"`) != 4 {
			t.Errorf("%s has the history\n%s\nand a has\n%s", h.name, got, want)
		}
		h.Want(1, "it was revoked at", "show", "shop")
		h.wantIn(h.importKey("--overwrite"), `skipped: line 2: "shop"`)
		h.wantIn(h.Must("restore", backup), "0 restored", "2 skipped")
		cmd := h.Command("create", "other", "--secret-stdin")
		cmd.Stdin = strings.NewReader(early)
		if outcome := rig.OutcomeOf(cmd); outcome.Code != 1 {
			t.Errorf("create on %s: %+v", h.name, outcome)
		}
	}

	// Sync copies by itself, so a host has the lines when etcd is gone.
	kept := a.create("kept")
	a.create("gone")
	a.Must("fleet", "status", "--wait")
	backup = a.WriteFile("backup", a.text())
	a.Must("delete", "gone", "--wait=1m")
	rig.Eventually(t, "b has the line", func() bool { return strings.Contains(b.run("show", "gone").Stderr, "revoked") })
	etcd.Kill()
	b.Must("fleet", "leave", "--force")
	rig.Must(t, os.Remove(b.File))
	b.wantIn(b.Must("restore", backup), "1 restored (0 disabled", "1 skipped")
	b.WantVerdict(kept, http.StatusOK)
}

func TestJoinRefusesAFleetThatHoldsWhatTheHostRevoked(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	a, b, leaked := newFleet(t, etcd)
	a.create("paused")
	a.create("resumed")
	a.Must("disable", "resumed", "--wait=1m")
	b.Must("history")
	b.Must("fleet", "leave", "--force")
	b.Must("delete", "leaked")
	b.Must("disable", "paused")
	b.importKey()
	b.Must("delete", "shop")
	a.run("enable", "resumed", "--wait=0s")

	join := []string{"fleet", "join", "--etcd", etcd.URLs(), "--host", "b", "--discard-local"}
	b.Want(1, `holds 2 of the tokens that this host has revoked: "leaked", revoked at`, join...)
	b.Want(1, `; "paused", revoked at`, join...)
	b.WantVerdict(leaked, http.StatusUnauthorized)
	a.run("delete", "leaked", "--wait=0s")
	a.run("disable", "paused", "--wait=0s")
	b.Must(join...)
	// What b revoked on its own now holds on a too.
	a.wantIn(a.importKey(), `skipped: line 2: "shop"`)
}

func TestAnOlderHostsEditsCountAsLostLines(t *testing.T) {
	t.Parallel()
	release, err := rig.BuildRelease(t.TempDir())
	rig.Must(t, err)
	etcd, old := startEtcd(t), newHost(t, "old")
	a, _, leaked := newFleet(t, etcd)
	kill(old.daemon)
	old.Host = old.With(release)
	old.startDaemon()
	old.enter("join", etcd.URLs())
	backup := a.WriteFile("backup", a.text())
	old.waitForVerdict(a.create("new"), http.StatusOK)
	old.Must("delete", "leaked", "--wait=1m")
	a.wantIn(a.Must("restore", backup, "--wait=1m"), `disabled: "leaked": the history has lost lines`)
	old.waitForVerdict(leaked, http.StatusUnauthorized)
}
