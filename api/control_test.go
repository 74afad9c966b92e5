package api_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

func TestStatus(t *testing.T) {
	d := newDaemon(t)
	token := d.Create("ci")
	began := time.Now()
	d.serve(api.Config{Version: "v9"})
	d.Asks(3, 200, token)()
	good, err := os.ReadFile(d.File)
	must(t, err)

	const form = `{"version":"v9","file":%q,"digest":"sha256:%x","loaded_at":%q,"error":"","tokens":1,"locked":0,"hashes":1,"reloads":0,` +
		`"cache":{"enabled":true,"entries":1,"hits":2,"misses":1,"contended":0,"evictions":0}}` + "\n"
	loaded := d.Status().LoadedAt
	want := fmt.Sprintf(form, d.File, sha256.Sum256(good), loaded.Format(time.RFC3339Nano))
	if got := d.Expect(200, request("GET /v1/status")).Body; got != want || loaded.Before(began) {
		t.Errorf("\n got %swant %s", got, want)
	}

	locked := `{"version": 1, "tokens": {"a": {"hash": "plain"}, "b": {"hash": "plain"}}}`
	must(t, d.Write(locked))
	if s := d.Status(); s.Tokens != 2 || s.Locked != 2 || s.Reloads != 1 || s.Cache.Entries != 0 || s.Digest != fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(locked))) {
		t.Errorf("after an edit: %+v", s)
	}
	must(t, os.Remove(d.File))
	if s := d.Status(); !strings.HasPrefix(s.Error, d.File) || s.Tokens != 2 {
		t.Errorf("without a file: %+v", s)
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
			d.ExpectOn(c, statuses[i], request(line))
			c.Close()
		}
	}
}

func TestMetrics(t *testing.T) {
	d := newDaemon(t)
	a, b := d.Create("id-one"), d.Put(shadow.Token{ID: "id-two", Expires: time.Now().Add(time.Hour)}, "")
	d.serve(api.Config{Version: "v9", Verifier: verifycache.Options{CacheSize: 1}})
	d.Asks(3, 200, a, b)()
	d.Asks(2, 401, "id-one:guess")()
	d.Expect(403, request("GET /v1/auth?scope=x", bearer(b)))
	d.Expect(400, request("GET /v1/auth?x", bearer(b))) // no verdict
	off := d.Put(shadow.Token{ID: "id-off", Disabled: true, Expires: time.Now().Add(time.Hour)}, "")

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
	d.Expect(401, auth(off))
	must(t, d.Write(`{"version": 1, "tokens": {"id-bad": {"hash": "plain"}}}`))
	check(map[string]float64{`verdicts_total{reason="disabled"}`: 1, "tokens_locked": 1, "reloads_total": 2})
	must(t, d.Write("{"))
	d.Expect(503, auth(a))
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
		status := d.Status()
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
