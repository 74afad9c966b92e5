package daemon

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

func TestHashesOfTheRealBinary(t *testing.T) {
	d := newDaemon(t)
	a, b, c := d.Create("a"), d.Create("b"), d.Create("c")
	slow := d.Must("create", "slow") // at the default cost, so that callers overlap
	d.StartDaemon()

	d.Costs(1, "a cold forgery", d.Asks(3, 401, forge(a)))
	d.Costs(1, "1,000 verifies", d.Asks(1000, 200, a))
	d.Costs(0, "warm forgeries", d.Asks(1, 401, forge(a), forge(a)))
	d.Costs(1, "64 at once from cold", func() {
		var callers sync.WaitGroup
		for range 64 {
			callers.Go(d.Asks(1, 200, slow))
		}
		callers.Wait()
	})
	d.Costs(2, "two more tokens", d.Asks(2, 200, b, c))
	for _, edit := range [][]string{{"set", "c", "--comment", "x"}, {"disable", "c"}, {"rotate", "c"}, {"delete", "c"}, {"create", "new"}} {
		d.Must(edit...)
		d.Costs(0, "the others, after "+edit[0], d.Asks(1, 200, a, b, slow))
	}
	d.Costs(0, "a deleted token", d.Asks(1, 401, c))

	d.Must("cache", "flush")
	d.Costs(1, "a flushed token", d.Asks(5, 200, a))
	d.Must("cache", "disable")
	d.Costs(20, "20 verifies with the cache off", d.Asks(20, 200, a))
	d.Must("cache", "enable")
	d.Costs(1, "20 with it on again", d.Asks(20, 200, a))
}

func TestProxmoxFileInPlace(t *testing.T) {
	hashes := map[string]string{
		"root@pam!monitoring":       "$y$j9T$tJcpz.VwOGonoohXlbp/FpqZwv8ixaRGf8JI0gpeqH0$ZdBT6LrzrUfj5dBJVHfD4OcAgYRqFkorqzdhlng1DX0",
		"backup@pbs!nightly":        "$y$j9T$a5IsVir0H1BbfulukuZsqovPJJ7KGg/RAGCreEftPq2$q3WtbVLQ2DYGTDG6UsVEYEEJno2Lmz4BjlT6SbJtYZ2",
		"ops@example.org@ldap!sync": "$5$/t68yPPceAO$x/esvH0qQDRF8PizGQgdki9/Hl98mstNMD8xcjHna3C",
	}
	secrets := map[string]string{
		"root@pam!monitoring":       "b3516318-a060-4171-bf89-5aad47991eff",
		"backup@pbs!nightly":        "93886412-2a7f-4f34-aa2a-0cfe33872bf2",
		"ops@example.org@ldap!sync": "8310133b-13d0-4ac6-9ecd-5726365a5714",
	}
	d := newDaemon(t)
	write := func() {
		flat, err := json.Marshal(hashes)
		must(t, err)
		must(t, d.Write(string(flat)))
	}
	ask := func(id string) string {
		return request("GET /v1/auth", "Authorization: PBSAPIToken="+id+":"+secrets[id])
	}
	write()

	plain := d.StartDaemon()
	d.Expect(503, auth("a:b"))
	if cause := d.Status().Error; !strings.Contains(cause, "--proxmox-secrets-only") || !strings.Contains(cause, "tokend import") {
		t.Errorf("without the flag, the error is %q", cause)
	}
	must(t, plain.Stop())

	d.StartDaemon("--proxmox-secrets-only")
	askAll := func() {
		for id := range hashes {
			if got := d.Expect(200, ask(id)).Header.Get("X-Token-Id"); got != id {
				t.Errorf("%s is accepted as %q", id, got)
			}
		}
	}
	d.Costs(uint64(len(hashes)), "every secret, twice", func() { askAll(); askAll() })
	for id := range hashes {
		delete(hashes, id)
		write()
		d.Expect(401, ask(id))
		d.Costs(0, "the others", askAll)
	}
}

func TestCacheCommandsByCaller(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can act as other users")
	}
	const root, owner, client = 0, 60001, 60002
	d := newDaemon(t)
	token := d.Create("ci")
	must(t, os.Chmod(d.Dir, 0o755))
	must(t, os.Chown(d.Dir, owner, owner))
	must(t, os.Chown(d.File, owner, owner))
	as := func(uid uint32) *syscall.SysProcAttr {
		return &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
	}
	serve := d.Command("serve", "--socket-mode", "0666")
	serve.SysProcAttr = as(owner)
	p, err := rig.Start(serve, d.Dir+"/tokend.log")
	must(t, err)
	defer p.Stop()
	must(t, p.WaitListening("unix", d.Socket))

	for _, command := range []string{"flush", "disable", "enable"} {
		for _, uid := range []uint32{client, owner, root} {
			d.Expect(200, auth(token))
			before := d.Status().Cache
			cmd := d.Command("cache", command)
			cmd.SysProcAttr = as(uid)
			out, err := cmd.CombinedOutput()
			after := d.Status().Cache
			if uid == client {
				if err == nil || !strings.Contains(string(out), "only root and the daemon's own user") || after != before {
					t.Errorf("a client's %s: %v: %s; the cache went from %+v to %+v", command, err, out, before, after)
				}
				d.AwaitLog(fmt.Sprintf(`msg="cache command denied" uid=%d pid=%d command=%s`, uid, cmd.Process.Pid, command))
				continue
			}
			if err != nil || after.Enabled != (command != "disable") || command != "enable" && after.Entries != 0 {
				t.Errorf("%s by uid %d: %v: %s; the cache is %+v", command, uid, err, out, after)
			}
			d.AwaitLog(fmt.Sprintf(`msg="cache command" command=%s uid=%d pid=%d`, command, uid, cmd.Process.Pid))
		}
	}
}

// The bucket gains one request in 86 seconds, so the count does not depend on speed.
func TestManyClientsGetWhatTheBucketAllows(t *testing.T) {
	const clients, requests, allowed = 64, 50, 1000
	d := newDaemon(t)
	token := d.Put(shadow.Token{ID: "ci", Rate: shadow.Rate{Requests: allowed, Per: day}}, "")
	d.StartDaemon()
	began, wrong := time.Now(), forge(token)
	var accepted atomic.Int64
	var running sync.WaitGroup
	for range clients {
		c := d.Dial(d.Socket)
		running.Go(func() {
			for range requests {
				d.ExpectOn(c, 401, auth(wrong))
				if reply, err := c.Ask(auth(token)); reply.Status == 200 {
					accepted.Add(1)
				} else if reply.Header.Get("X-Token-Reason") != "rate" {
					t.Errorf("got %v, %v", reply, err)
				}
			}
		})
	}
	running.Wait()
	if got, gained := accepted.Load(), int64(time.Since(began)/(day/allowed)); got < allowed || got > allowed+gained {
		t.Errorf("%d requests were accepted, want %d", got, allowed)
	}
}

func TestCachedVerdictAllocatesNothing(t *testing.T) {
	const requests, batch = 20_000, 50
	d := newDaemon(t)
	token := d.Put(shadow.Token{
		ID: "ci", Scopes: []string{"read"}, Expires: time.Now().Add(day).Truncate(time.Second),
		Rate: shadow.Rate{Requests: 1e6, Per: time.Second}, CIDRs: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")},
	}, "")
	d.StartDaemon()
	allocations := func() float64 {
		samples, err := d.Metrics()
		must(t, err)
		return samples["go_memstats_mallocs_total"]
	}
	c, text := d.Dial(d.Socket), request("GET /v1/auth?scope=read&address=192.0.2.1", bearer(token))
	d.ExpectOn(c, 200, text)
	before := allocations()
	for range requests / batch {
		must(t, c.Send(strings.Repeat(text, batch)))
		for range batch {
			if reply, err := c.Receive(); err != nil || reply.Status != 200 {
				t.Fatalf("got %v, %v", reply, err)
			}
		}
	}
	// The count includes a scrape's few thousand, and one for each batch's stat.
	if made := allocations() - before; made <= 0 || made > requests/2 {
		t.Errorf("%v allocations for %d requests", made, requests)
	}
}
