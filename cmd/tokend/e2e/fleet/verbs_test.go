//go:build integration

package fleet

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// states returns what "fleet status --json" says, such as "a=true b=false".
func (h *host) states() string {
	var status struct {
		Hosts []struct {
			Name    string
			Current bool
		}
	}
	rig.Must(h.T, json.Unmarshal([]byte(h.Must("fleet", "status", "--json")), &status))
	var states []string
	for _, host := range status.Hosts {
		states = append(states, fmt.Sprint(host.Name, "=", host.Current))
	}
	return strings.Join(states, " ")
}

func (h *host) wantStates(want string) {
	h.T.Helper()
	if got := h.states(); got != want {
		h.T.Fatalf("the hosts are %q, want %q", got, want)
	}
}

func TestEveryEditingVerbEditsTheFleet(t *testing.T) {
	t.Parallel()
	a, b, token := newFleet(t, startEtcd(t))
	const wait = "--wait=1m"
	a.Must("disable", "leaked", wait)
	b.WantVerdict(token, http.StatusUnauthorized)
	b.Must("enable", "leaked", wait)
	a.WantVerdict(token, http.StatusOK)
	rotated := a.Must("rotate", "leaked", wait)
	b.WantVerdict(token, http.StatusUnauthorized)
	b.WantVerdict(rotated, http.StatusOK)
	a.Must("set", "leaked", "--comment", "before", wait)

	edit := b.Command("edit", wait)
	edit.Env = append(edit.Env, "EDITOR=sed -i s/before/after/")
	if o := rig.OutcomeOf(edit); o.Code != 0 || !strings.Contains(a.Must("show", "leaked"), "after") {
		t.Fatalf("edit: %+v", o)
	}
	table := filepath.Join(t.TempDir(), "keys.csv")
	const foreign = "shop_live_0123456789abcdef0123456789abcdef"
	rig.Must(t, os.WriteFile(table, []byte("id,token\nshop,"+foreign+"\n"), 0o600))
	a.Must("import", "--from", "csv", table, wait)
	b.waitForVerdict(foreign, http.StatusOK)

	b.Must("delete", "--wait", "leaked")
	a.WantVerdict(rotated, http.StatusUnauthorized)
	a.Want(1, "no such id", "delete", "leaked", wait)
	if a.text() != b.text() || !strings.Contains(a.text(), `"version": 2`) {
		t.Errorf("the mirrors differ, or are not version 2:\n%s\n%s", a.text(), b.text())
	}
}

func TestAHostThatDoesNotConfirm(t *testing.T) {
	t.Parallel()
	a, b, leaked := newFleet(t, startEtcd(t))
	kill(b.sync)
	created := a.Want(0, "warning: the edit is stored, but these hosts have not confirmed it", "create", "new")
	a.waitForVerdict(created, http.StatusOK)
	rotated := a.Want(4, "not confirmed", "rotate", "new", "--wait", "0s")
	a.waitForVerdict(rotated, http.StatusOK)
	a.Want(4, "not confirmed", "delete", "leaked", "--wait", "0s")
	rig.Eventually(t, "a is current", func() bool { return a.states() == "a=true b=false" })
	b.WantVerdict(leaked, http.StatusOK)
	for _, rerun := range []string{"delete leaked", "delete --missing-ok leaked", "enable new", "fleet status"} {
		a.Want(4, "have not confirmed it: b\n", append(strings.Fields(rerun), "--wait", "100ms")...)
	}
	edit := a.Command("edit", "--wait", "100ms")
	edit.Env = append(edit.Env, "EDITOR=sed -i /leaked/d")
	if o := rig.OutcomeOf(edit); o.Code != 4 || o.Stdout != "unchanged" {
		t.Errorf("an edit that finds the token gone already: %+v", o)
	}
	// The last import adds a token, but also repeats the replacement of a secret.
	table := filepath.Join(t.TempDir(), "keys.csv")
	for _, step := range []struct {
		rows string
		code int
	}{{"shop,%s1\n", 0}, {"shop,%s2\n", 4}, {"shop,%s2\nother,%[1]s3\n", 4}} {
		rig.Must(t, os.WriteFile(table, fmt.Appendf(nil, "id,token\n"+step.rows, strings.Repeat("key", 12)), 0o600))
		if o := a.run("import", "--from", "csv", "--overwrite", table, "--wait", "100ms"); o.Code != step.code {
			t.Errorf("importing %q: got %+v, want exit %d", step.rows, o, step.code)
		}
	}

	b.startSync()
	a.Must("fleet", "status", "--wait", "1m")
	b.WantVerdict(leaked, http.StatusUnauthorized)
	b.Want(3, "another sync is running", "sync")

	kill(b.sync)
	a.Want(1, "use `tokend fleet leave`", "fleet", "forget", "a")
	a.Want(1, "no host of that name", "fleet", "forget", "c")
	a.Must("fleet", "forget", "b")
	a.Must("delete", "new", "--wait", "1m")
	a.wantStates("a=true")
}

func TestAnOldStorePutBackStillEditsTheFleet(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	a, b := newHost(t, "a"), newHost(t, "b")
	leaked := a.create("leaked")
	version1 := a.text()
	a.enter("init", etcd.URLs())
	b.enter("join", etcd.URLs())
	kill(a.sync)
	rig.Must(t, a.Write(version1))
	a.Want(4, "not confirmed", "delete", "leaked", "--wait", "0s")
	b.waitForVerdict(leaked, http.StatusUnauthorized)

	// A copy of a mirror is in no fleet, and takes no edit until it is made an ordinary store.
	backup := newHost(t, "backup")
	rig.Must(t, backup.Write(b.text()))
	backup.Want(3, "mirror", "create", "new")
	backup.Must("fleet", "leave", "--force")
	backup.create("new")
}

func TestJoiningAndLeaving(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	a, b, leaked := newFleet(t, etcd)
	c := newHost(t, "c")
	join := func(name string, flags ...string) []string {
		return append([]string{"fleet", "join", "--etcd", etcd.URLs(), "--host", name}, flags...)
	}
	c.Want(1, "another machine has the name b", join("b")...)
	rig.Must(t, c.Write("damaged"))
	c.Want(1, "--discard-local", join("c")...)
	rig.Must(t, os.Remove(c.File))
	local := c.create("leaked") // the same id as in the fleet, with another secret
	c.Want(1, `1 of the tokens in `+c.File+`, such as "leaked"`, join("c")...)
	c.WantVerdict(local, http.StatusOK)
	a.wantStates("a=true b=true")

	c.Must(join("c", "--discard-local")...)
	c.Must(join("c")...)
	c.WantVerdict(local, http.StatusUnauthorized)
	c.WantVerdict(leaked, http.StatusOK)
	a.wantStates("a=true b=true c=true")

	// c has no sync, and still takes the revocation with it.
	a.Want(4, "not confirmed", "disable", "leaked", "--wait", "0s")
	c.Must("fleet", "leave")
	c.WantVerdict(leaked, http.StatusUnauthorized)
	b.Must("fleet", "leave")
	b.waitForLog("not in a fleet")
	b.Must("enable", "leaked")
	b.WantVerdict(leaked, http.StatusOK)
	a.Must("fleet", "status", "--wait", "1m")
	if a.wantStates("a=true"); !strings.Contains(b.text(), `"version": 1`) {
		t.Errorf("the store is not version 1 again:\n%s", b.text())
	}
}

func TestChangesOfHostsAreLoggedToTheJournal(t *testing.T) {
	t.Parallel()
	urls, a, b := startEtcd(t).URLs(), newHost(t, "a"), newHost(t, "b")
	journal, err := net.ListenPacket("unixgram", filepath.Join(a.Dir, "journal"))
	rig.Must(t, err)
	defer journal.Close()
	a.create("kept")
	for _, step := range []struct {
		on         *host
		args, want string
	}{
		{a, "init --host a --etcd " + urls, `fleet-init host="a" etcd="` + urls + `" prefix="/tokend"`},
		{b, "join --host b --etcd " + urls, `fleet-join host="b"`},
		{b, "leave --force", "fleet-leave force=true"},
		{a, "forget b", `fleet-forget host="b" actor="uid `},
	} {
		cmd := step.on.Command(strings.Fields("fleet " + step.args)...)
		cmd.Env = append(cmd.Env, "TOKEND_JOURNAL_SOCKET="+journal.LocalAddr().String())
		if o := rig.OutcomeOf(cmd); o.Code != 0 {
			t.Fatalf("%s: %+v", step.args, o)
		}
		record := make([]byte, 4096)
		rig.Must(t, journal.SetReadDeadline(time.Now().Add(time.Minute)))
		if n, _, err := journal.ReadFrom(record); !strings.HasPrefix(string(record[:n]), "MESSAGE=edit verb="+step.want) {
			t.Errorf("%s: got %q, %v", step.args, record[:n], err)
		}
	}
}

func TestUnregisterOnExit(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	a, b, leaked := newFleet(t, etcd)
	kill(b.sync)
	b.startSync("--unregister-on-exit")
	kept := a.create("kept")
	a.Must("fleet", "status", "--wait", "1m")
	rig.Must(t, b.sync.Stop())
	a.Must("delete", "leaked", "--wait", "1m")
	b.WantVerdict(leaked, http.StatusServiceUnavailable)

	b.startSync()
	b.waitForVerdict(kept, http.StatusOK)
	b.WantVerdict(leaked, http.StatusUnauthorized)
}

func TestSyncMetrics(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	a, b, _ := newFleet(t, etcd)
	address, err := etcdrig.FreeAddress()
	rig.Must(t, err)
	kill(b.sync)
	b.startSync("--metrics-listen", address)
	rig.Must(t, b.sync.WaitListening("tcp", address))
	metric := func(name string) (value float64) {
		response, err := http.Get("http://" + address + "/metrics")
		rig.Must(t, err)
		defer response.Body.Close()
		text, err := io.ReadAll(response.Body)
		rig.Must(t, err)
		_, sample, _ := strings.Cut(string(text), "\ntokend_sync_"+name+" ")
		_, err = fmt.Sscan(sample, &value)
		rig.Must(t, err)
		return value
	}
	a.Must("delete", "leaked", "--wait", "1m")
	rig.Eventually(t, "the edit is counted", func() bool { return metric("sequence") == 2 && metric("last_success_timestamp_seconds") > 0 })
	for _, file := range []string{manualPage, "../../../../docs/examples/alerts.yml"} {
		text, err := os.ReadFile(file)
		rig.Must(t, err)
		for _, named := range regexp.MustCompile(`tokend_sync_(\w+)`).FindAllStringSubmatch(string(text), -1) {
			metric(named[1]) // fails unless it is served
		}
	}
	etcd.Kill()
	rig.Eventually(t, "a failure is counted", func() bool { return metric("failures_total") > 0 })
	failures, lastSuccess := metric("failures_total"), metric("last_success_timestamp_seconds")
	rig.Eventually(t, "another is counted", func() bool { return metric("failures_total") > failures })
	if metric("last_success_timestamp_seconds") != lastSuccess || metric("sequence") != 2 {
		t.Error("a failure changed the last success or the sequence number")
	}
}
