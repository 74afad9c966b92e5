//go:build integration

package fleet

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

const manualPage = "../../../../docs/fleet.md"

// A recipe is the commands under the manual's "Set up etcd". Only their
// addresses, ports and directory are changed.
type recipe struct {
	t                                  *testing.T
	dir, clientPort                    string
	certificates, member, roles, enter string
	path                               string // for the shell, to find the programs
}

func readRecipe(t *testing.T, tokend, server string) *recipe {
	programs := t.TempDir()
	r := &recipe{t: t, dir: t.TempDir(), path: filepath.Dir(tokend) + ":" + programs}
	for name, tool := range map[string]string{"etcd": server, "etcdctl": "etcdctl"} {
		path, err := etcdrig.Tool(tool)
		rig.Must(t, err)
		rig.Must(t, os.Symlink(path, filepath.Join(programs, name)))
	}
	port := func() string {
		address, err := rig.FreePort()
		rig.Must(t, err)
		_, port, _ := net.SplitHostPort(address)
		return port
	}
	r.clientPort = port()
	page, err := os.ReadFile(manualPage)
	rig.Must(t, err)
	_, section, _ := strings.Cut(string(page), "\n## Set up etcd\n")
	section, _, _ = strings.Cut(section, "\n## ")
	section = strings.NewReplacer("10.0.0.", "127.0.0.", ":2379", ":"+r.clientPort, ":2380", ":"+port(), "/etc/tokend/etcd", r.dir).Replace(section)
	blocks := rig.Blocks(section)
	if len(blocks) != 4 {
		t.Fatalf("the recipe has %d blocks of commands, want 4", len(blocks))
	}
	r.certificates, r.member, r.roles, r.enter = blocks[0].Text, blocks[1].Text, blocks[2].Text, blocks[3].Text
	return r
}

// command returns a shell on host h.
func (r *recipe) command(h *host, script string, variables ...string) *exec.Cmd {
	cmd := exec.Command("sh", "-eu", "-c", script)
	cmd.Dir = r.dir
	cmd.Env = append(append(h.Command().Env, "PATH="+r.path+":"+os.Getenv("PATH")), variables...)
	return cmd
}

// setUpEtcd follows the recipe on ops, up to the point where hosts enter the fleet.
func setUpEtcd(ops *host, server string) *recipe {
	t := ops.T
	r := readRecipe(t, ops.Binary, server)
	r.want(0, "", ops, r.certificates)
	for n := 1; n <= 3; n++ {
		// The election timeout is generous, for a machine that is busy with other tests.
		start := r.command(ops, r.member, fmt.Sprint("N=", n), "ETCD_HEARTBEAT_INTERVAL=300", "ETCD_ELECTION_TIMEOUT=3000")
		member, err := rig.Start(start, filepath.Join(r.dir, fmt.Sprint("etcd", n, ".log")))
		rig.Must(t, err)
		t.Cleanup(func() { kill(member) })
		rig.Must(t, member.WaitListening("tcp", fmt.Sprint("127.0.0.", n, ":", r.clientPort)))
	}
	exports, _, _ := strings.Cut(r.roles, "\n")
	rig.Eventually(t, "etcd has a leader", func() bool {
		return rig.OutcomeOf(r.command(ops, exports+"\netcdctl endpoint health --cluster")).Code == 0
	})
	r.want(0, "", ops, r.roles)
	return r
}

// Its Status is for root alone.
func TestAnEtcdThatHidesItsVersionGetsNoLease(t *testing.T) {
	t.Parallel()
	ops := newHost(t, "ops")
	r := setUpEtcd(ops, etcdrig.Old)
	ops.create("kept")
	r.want(3, "is version 3.6.8", ops, strings.Replace(r.enter, "$VERB", "$VERB --lease 5s", 1), "VERB=init", "NAME=ops")
	r.want(0, "is version 3.6.8", ops, r.enter, "VERB=init", "NAME=ops")
}

func TestTheManualsRecipeForTLSAndRoles(t *testing.T) {
	t.Parallel()
	ops, web, stranger := newHost(t, "ops"), newHost(t, "web1"), newHost(t, "stranger")
	r := setUpEtcd(ops, "etcd")
	leaked := ops.create("leaked")
	r.want(0, "", ops, r.enter, "VERB=init", "NAME=ops")
	r.want(0, "", web, r.enter, "VERB=join", "NAME=web1")
	ops.startSync()
	web.startSync()
	web.WantVerdict(leaked, http.StatusOK)
	if o := web.run("fleet", "status", "--wait", "1m"); o.Code != 0 || strings.Contains(o.Stderr, "permission") {
		t.Errorf("fleet status with the mirror's role: %+v", o)
	}

	metered := ops.create("metered", "--quota", "10/total")
	web.waitForVerdict(metered, http.StatusOK)

	const denied = "does not let this host's certificate do that"
	web.Want(3, denied, "create", "intruder")
	web.Want(3, denied, "delete", "leaked")
	web.Want(3, denied, "fleet", "forget", "ops")
	r.want(3, denied, stranger, strings.Replace(r.enter, "--host $NAME", "--host web2", 1), "VERB=join", "NAME=web1")
	url := "https://127.0.0.1:" + r.clientPort
	stranger.Want(3, "unknown authority", "fleet", "join", "--etcd", url)
	stranger.Want(3, "cannot reach", "fleet", "join", "--etcd", url, "--etcd-cacert", filepath.Join(r.dir, "ca.crt"))
	r.want(3, "the daemon could read", stranger, strings.Replace(r.enter, "chmod 600", "chmod 644", 1), "VERB=join", "NAME=root")

	// The pods of the Kubernetes example share a certificate, and can reach only their own kind.
	example, err := os.ReadFile("../../../../docs/examples/kubernetes.yaml")
	rig.Must(t, err)
	podName := regexp.MustCompile(`--host=(.*)`).FindStringSubmatch(string(example))[1]
	joinAsPod := func(name string) string { return strings.Replace(r.enter, "--host $NAME", "--host "+name, 1) }
	pod := newHost(t, "pod")
	r.want(3, denied, pod, joinAsPod("service-7d9f"), "VERB=join", "NAME=service")
	r.want(0, "", pod, joinAsPod(strings.Replace(podName, "$(POD)", "service-7d9f", 1)), "VERB=join", "NAME=service")
	pod.startSync("--unregister-on-exit")
	pod.waitForLog("the mirror is current")
	pod.WantVerdict(leaked, http.StatusOK)
	pod.Want(3, denied, "fleet", "forget", "web1")
	pod.Want(3, denied, "delete", "leaked")
	rig.Must(t, pod.sync.Stop())

	// A role of the release before has no right to the usage.
	r.want(0, "", ops, strings.SplitN(r.roles, "\n", 2)[0]+"\netcdctl role revoke-permission web1 --prefix /tokend/usage/")
	web.Want(0, "grant-permission ROLE --prefix readwrite /tokend/usage/", "fleet", "status")
	web.waitForVerdict(ops.create("unmetered", "--quota", "10/total"), http.StatusServiceUnavailable)

	ops.Must("delete", "leaked", "--wait", "1m")
	web.WantVerdict(leaked, http.StatusUnauthorized)
	web.Must("fleet", "leave")
	ops.wantStates("ops=true")
}

func (r *recipe) want(code int, stderr string, h *host, script string, variables ...string) {
	r.t.Helper()
	if o := rig.OutcomeOf(r.command(h, script, variables...)); o.Code != code || !strings.Contains(o.Stderr, stderr) {
		r.t.Fatalf("%s\ngot %+v, want exit %d and %q", script, o, code, stderr)
	}
}
