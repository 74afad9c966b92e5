package daemon

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

// costs checks how many hashes do takes.
func (d *daemon) costs(hashes uint64, what string, do func()) {
	d.T.Helper()
	before := d.status().Hashes
	do()
	if got := d.status().Hashes - before; got != hashes {
		d.T.Errorf("%s cost %d hashes, want %d", what, got, hashes)
	}
}

// asks returns a function that presents each secret that many times.
func (d *daemon) asks(times, status int, secrets ...string) func() {
	return func() {
		c := d.Dial(d.Socket)
		defer c.Close()
		for _, secret := range secrets {
			for range times {
				d.wantOn(c, status, auth(secret))
			}
		}
	}
}

func TestHashesOfTheRealBinary(t *testing.T) {
	d := newDaemon(t)
	a, b, c := d.create("a"), d.create("b"), d.create("c")
	slow := d.Must("create", "slow") // at the default cost, so that callers overlap
	d.StartDaemon()

	d.costs(1, "a cold forgery", d.asks(3, 401, forge(a)))
	d.costs(1, "1,000 verifies", d.asks(1000, 200, a))
	d.costs(0, "warm forgeries", d.asks(1, 401, forge(a), forge(a)))
	d.costs(1, "64 at once from cold", func() {
		var callers sync.WaitGroup
		for range 64 {
			callers.Go(d.asks(1, 200, slow))
		}
		callers.Wait()
	})
	d.costs(2, "two more tokens", d.asks(2, 200, b, c))
	for _, edit := range [][]string{{"set", "c", "--comment", "x"}, {"disable", "c"}, {"rotate", "c"}, {"delete", "c"}, {"create", "new"}} {
		d.Must(edit...)
		d.costs(0, "the others, after "+edit[0], d.asks(1, 200, a, b, slow))
	}
	d.costs(0, "a deleted token", d.asks(1, 401, c))

	d.Must("cache", "flush")
	d.costs(1, "a flushed token", d.asks(5, 200, a))
	d.Must("cache", "disable")
	d.costs(20, "20 verifies with the cache off", d.asks(20, 200, a))
	d.Must("cache", "enable")
	d.costs(1, "20 with it on again", d.asks(20, 200, a))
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
	d.want(503, auth("a:b"))
	if cause := d.status().Error; !strings.Contains(cause, "--proxmox-secrets-only") || !strings.Contains(cause, "tokend import") {
		t.Errorf("without the flag, the error is %q", cause)
	}
	must(t, plain.Stop())

	d.StartDaemon("--proxmox-secrets-only")
	askAll := func() {
		for id := range hashes {
			if got := d.want(200, ask(id)).Header.Get("X-Token-Id"); got != id {
				t.Errorf("%s is accepted as %q", id, got)
			}
		}
	}
	d.costs(uint64(len(hashes)), "every secret, twice", func() { askAll(); askAll() })
	for id := range hashes {
		delete(hashes, id)
		write()
		d.want(401, ask(id))
		d.costs(0, "the others", askAll)
	}
}

func TestStatus(t *testing.T) {
	d := newDaemon(t)
	token := d.create("ci")
	began := time.Now()
	d.serve(api.Config{Version: "v9"})
	d.asks(3, 200, token)()
	good, err := os.ReadFile(d.File)
	must(t, err)

	const form = `{"version":"v9","file":%q,"digest":"sha256:%x","loaded_at":%q,"error":"","tokens":1,"locked":0,"hashes":1,"reloads":0,` +
		`"cache":{"enabled":true,"entries":1,"hits":2,"misses":1,"contended":0,"evictions":0}}` + "\n"
	loaded := d.status().LoadedAt
	want := fmt.Sprintf(form, d.File, sha256.Sum256(good), loaded.Format(time.RFC3339Nano))
	if got := d.want(200, request("GET /v1/status")).Body; got != want || loaded.Before(began) {
		t.Errorf("\n got %swant %s", got, want)
	}

	locked := `{"version": 1, "tokens": {"a": {"hash": "plain"}, "b": {"hash": "plain"}}}`
	must(t, d.Write(locked))
	if s := d.status(); s.Tokens != 2 || s.Locked != 2 || s.Reloads != 1 || s.Cache.Entries != 0 || s.Digest != fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(locked))) {
		t.Errorf("after an edit: %+v", s)
	}
	must(t, os.Remove(d.File))
	if s := d.status(); !strings.HasPrefix(s.Error, d.File) || s.Tokens != 2 {
		t.Errorf("without a file: %+v", s)
	}
}

func TestCacheCommandsByCaller(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can act as other users")
	}
	const root, owner, client = 0, 60001, 60002
	d := newDaemon(t)
	token := d.create("ci")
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
			d.want(200, auth(token))
			before := d.status().Cache
			cmd := d.Command("cache", command)
			cmd.SysProcAttr = as(uid)
			out, err := cmd.CombinedOutput()
			after := d.status().Cache
			if uid == client {
				if err == nil || !strings.Contains(string(out), "only root and the daemon's own user") || after != before {
					t.Errorf("a client's %s: %v: %s; the cache went from %+v to %+v", command, err, out, before, after)
				}
				d.awaitLog(fmt.Sprintf(`msg="cache command denied" uid=%d pid=%d command=%s`, uid, cmd.Process.Pid, command))
				continue
			}
			if err != nil || after.Enabled != (command != "disable") || command != "enable" && after.Entries != 0 {
				t.Errorf("%s by uid %d: %v: %s; the cache is %+v", command, uid, err, out, after)
			}
			d.awaitLog(fmt.Sprintf(`msg="cache command" command=%s uid=%d pid=%d`, command, uid, cmd.Process.Pid))
		}
	}
}

func TestRoutesOfEachListener(t *testing.T) {
	d := newDaemon(t)
	verdicts, metrics := d.listenTCP(), d.listenTCP()
	d.serve(api.Config{Inherited: map[string][]net.Listener{"tcp": {verdicts}, "metrics": {metrics}}})
	for line, statuses := range map[string][3]int{ // on --listen, --metrics-listen and the socket
		"GET /v1/auth": {401, 404, 401}, "GET /v1/envoy/-/": {401, 404, 401}, "POST /v1/verify": {400, 404, 400},
		"GET /healthz": {200, 200, 200}, "GET /readyz": {200, 200, 200}, "POST /readyz": {405, 405, 405},
		"GET /metrics": {404, 200, 200}, "GET /v1/status": {404, 404, 200}, "GET /v1/cache/flush": {404, 404, 405},
		"POST /v1/cache/flush": {404, 404, 200}, "POST /v1/cache/enable": {404, 404, 200}, "POST /v1/cache/disable": {404, 404, 200},
	} {
		for i, address := range []net.Addr{verdicts.Addr(), metrics.Addr(), &net.UnixAddr{Net: "unix", Name: d.Socket}} {
			c, err := rig.Dial(address.Network(), address.String())
			must(t, err)
			d.wantOn(c, statuses[i], request(line))
			c.Close()
		}
	}
}

func TestMetrics(t *testing.T) {
	d := newDaemon(t)
	a, b := d.create("id-one"), d.put(shadow.Token{ID: "id-two", Expires: time.Now().Add(time.Hour)}, "")
	d.serve(api.Config{Version: "v9", Verifier: verifycache.Options{CacheSize: 1}})
	d.asks(3, 200, a, b)()
	d.asks(2, 401, "id-one:guess")()
	d.want(403, request("GET /v1/auth?scope=x", bearer(b)))
	d.want(400, request("GET /v1/auth?x", bearer(b))) // no verdict
	off := d.put(shadow.Token{ID: "id-off", Disabled: true, Expires: time.Now().Add(time.Hour)}, "")

	check := func(want map[string]float64) {
		t.Helper()
		samples, err := d.Metrics()
		must(t, err)
		for name, value := range want {
			if got, ok := samples["tokend_"+name]; !ok || got != value {
				t.Errorf("%s is %v (present: %v), want %v", name, got, ok, value)
			}
		}
		if text := fmt.Sprint(samples); strings.Contains(text, "id-") {
			t.Errorf("an id is in a label: %s", text)
		}
	}
	check(map[string]float64{
		`verdicts_total{reason="accepted"}`: 6, `verdicts_total{reason="invalid"}`: 2, `verdicts_total{reason="scope"}`: 1,
		`verdicts_total{reason="expired"}`: 0, `verdicts_total{reason="busy"}`: 0, `build_info{version="v9"}`: 1,
		"cache_enabled": 1, "cache_entries": 1, "cache_hits_total": 5, "cache_misses_total": 2, "cache_evictions_total": 1,
		"cache_contended_total": 0, "hashes_total": 2, `hash_duration_seconds_count{scheme="argon2id"}`: 2,
		`hash_queue_depth{lane="generated"}`: 0, `hash_queue_depth{lane="other"}`: 0,
		"file_healthy": 1, "reloads_total": 1, "tokens": 3, "tokens_expiring": 1, "tokens_locked": 0,
	})
	d.want(401, auth(off))
	must(t, d.Write(`{"version": 1, "tokens": {"id-bad": {"hash": "plain"}}}`))
	check(map[string]float64{`verdicts_total{reason="disabled"}`: 1, "tokens_locked": 1, "reloads_total": 2})
	must(t, d.Write("{"))
	d.want(503, auth(a))
	check(map[string]float64{`verdicts_total{reason="unavailable"}`: 1, "file_healthy": 0})
}

func TestStatusOfAMirror(t *testing.T) {
	d := newDaemon(t)
	lease := func(left time.Duration) {
		var now unix.Timespec
		boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
		must(t, errors.Join(err, unix.ClockGettime(unix.CLOCK_BOOTTIME, &now)))
		text := fmt.Appendf(nil, `{"boot": %q, "fleet": "fleet", "floor": 7, "deadline_ns": %d}`, strings.TrimSpace(string(boot)), now.Nano()+int64(left))
		must(t, errors.Join(os.WriteFile(d.File+".new", text, 0o644), os.Rename(d.File+".new", d.File+".lease")))
	}
	lease(time.Hour)
	must(t, shadow.NewEditor(d.File).Install(t.Context(), func(store *shadow.Snapshot) (*shadow.Snapshot, *shadow.Mirror, error) {
		return store, &shadow.Mirror{Fleet: "fleet", Sequence: 7, Nonce: "nonce", Lease: time.Hour}, nil
	}))
	d.serve(api.Config{})
	check := func(least, most float64) {
		t.Helper()
		status := d.status()
		samples, err := d.Metrics()
		must(t, err)
		left, present := samples["tokend_lease_remaining_seconds"]
		if status.Sequence != 7 || samples["tokend_mirror_sequence"] != 7 || !present ||
			min(left, status.LeaseSeconds) < least || max(left, status.LeaseSeconds) > most || (status.Error != "") != (most == 0) {
			t.Errorf("the status is %+v, and the metrics have sequence %v and %v s", status, samples["tokend_mirror_sequence"], left)
		}
	}
	check(3000, 3600)
	lease(-time.Second)
	check(0, 0)
}

func TestReloadReportsABadFile(t *testing.T) {
	d := newDaemon(t)
	d.serve(api.Config{})
	must(t, d.client().Reload(t.Context()))
	must(t, d.Write("{"))
	if err := d.client().Reload(t.Context()); err == nil || !strings.Contains(err.Error(), d.File) {
		t.Errorf("got %v", err)
	}
}
