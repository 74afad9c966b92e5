package shadow_test

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/leasefile"
)

// mirrorSample is a file of version 2, which every later tokend must read.
const mirrorSample = "testdata/version2.shadow"

func TestMirrorSampleOpensWhole(t *testing.T) {
	text := content(t, mirrorSample)
	for name, text := range layouts(t, text) {
		snapshot := parse(t, text)
		want := shadow.Mirror{Fleet: "K3TQ7M2XW5HZRB4NDJ6YVCFGLA", Sequence: 42, Nonce: "P7WD2RZK5NXH3MBT6CQJYVF4GS", Lease: 30 * time.Second}
		if got, _ := snapshot.Mirror(); got != want {
			t.Errorf("%s: it mirrors %+v", name, got)
		}
		acme, _, ok := snapshot.ByForeignToken([]byte(foreignToken), time.Now())
		if !ok || acme.Rate().String() != "100/m" || !acme.AllowsAddress(netip.MustParseAddr("2001:db8::1")) || acme.AllowsAddress(netip.IPv6Loopback()) {
			t.Errorf("%s: acme is not as stored", name)
		}
		if issuer, _ := snapshot.BySecret([]byte(ciToken))[0].Issuer(); issuer.Prefix != "cust-" || len(issuer.Scopes) != 2 || issuer.Max != 10_000 {
			t.Errorf("%s: the issuer is %+v", name, issuer)
		}
	}

	snapshot := parse(t, text)
	mirror, _ := snapshot.Mirror()
	draft := new(shadow.Snapshot).Draft()
	must(t, putting(snapshot.ByID("portal").Token(), snapshot.ByID("acme").Token())(draft))
	rebuilt, err := draft.Snapshot()
	must(t, err)
	path := saved(t, "damaged")
	install(t, path, rebuilt, &mirror)
	wantContent(t, path, text)
}

func install(t *testing.T, path string, entries *shadow.Snapshot, mirror *shadow.Mirror) {
	t.Helper()
	must(t, shadow.NewEditor(path).Install(t.Context(), func(*shadow.Snapshot) (*shadow.Snapshot, *shadow.Mirror, error) { return entries, mirror, nil }))
}

func TestMirrorIsNotEdited(t *testing.T) {
	ordinary := file(`"acme": ` + plain)
	putBack := saved(t, ordinary)
	must(t, leasefile.Write(putBack, leasefile.Lease{Fleet: "f"}))
	joined := saved(t, ordinary)
	must(t, os.WriteFile(joined+".fleet", nil, 0o600))
	for _, path := range []string{saved(t, content(t, mirrorSample)), putBack, joined} {
		text := content(t, path)
		wantIs(t, shadow.Edit(t.Context(), path, deleting("acme")), shadow.ErrMirror)
		wantIs(t, shadow.NewEditor(path).EditOrCreate(t.Context(), deleting("acme")), shadow.ErrMirror)
		wantContent(t, path, text)

		install(t, path, parse(t, ordinary), nil)
		must(t, errors.Join(leasefile.Remove(path), os.RemoveAll(path+".fleet")))
		must(t, shadow.Edit(t.Context(), path, deleting("acme")))
		wantContent(t, path, noTokens)
	}
}

func TestWithCopiesEntriesAsTheyAre(t *testing.T) {
	want := parse(t, file(`"a": `+holdsKey1, `"b": `+holdsKey1, `"c": {"typo":1}`))
	got, err := parse(t, file(`"a": `+holdsKey1, `"gone": `+plain)).With(map[string]string{"b": want.ByID("b").JSON(), "c": `{"typo":1}`, "gone": ""})
	if err != nil || got.EntriesDigest() != want.EntriesDigest() || got.ByID("a").Fault(time.Now()) == nil {
		t.Errorf("got %v, %v", got, err)
	}
	for _, value := range []string{"{", "{}, \"x\": {}", "{},\n    \"x\": {}", "{\n}", " {}"} {
		_, err := want.With(map[string]string{"a": value})
		wantError(t, err, "valid JSON on one line")
	}
}

func TestStoreAnswersOnlyUnderAValidLease(t *testing.T) {
	entries, mirror := parse(t, file(`"a": `+plain)), shadow.Mirror{Fleet: "f", Sequence: 5, Nonce: "n", Lease: time.Minute}
	valid := leasefile.Lease{Fleet: "f", Floor: 5, Deadline: leasefile.BootTime() + time.Hour}
	writing := func(lease leasefile.Lease) func(string) {
		return func(path string) { must(t, leasefile.Write(path, lease)) }
	}
	for _, test := range []struct {
		cause string
		spoil func(path string)
	}{
		{"it has run out", writing(leasefile.Lease{Fleet: "f", Floor: 5, Deadline: leasefile.BootTime()})},
		{"an older mirror", writing(leasefile.Lease{Fleet: "f", Floor: 6, Deadline: valid.Deadline})},
		{"not a mirror of the fleet", writing(leasefile.Lease{Fleet: "other", Floor: 5, Deadline: valid.Deadline})},
		{"no such file", func(path string) { must(t, leasefile.Remove(path)) }},
		{"it is damaged", func(path string) { replaceFile(t, path+".lease", "") }},
		{"world-writable", func(path string) { must(t, os.Chmod(path+".lease", 0o666)) }},
		{"before the last reboot", func(path string) {
			replaceFile(t, path+".lease", strings.Replace(content(t, path+".lease"), `"boot":"`, `"boot":"0`, 1))
		}},
		{"an older mirror", func(path string) {
			install(t, path, entries, &shadow.Mirror{Fleet: "f", Sequence: 4, Nonce: "n", Lease: time.Minute})
		}},
		{"not a mirror of the fleet", func(path string) { install(t, path, entries, nil) }},
	} {
		t.Run(test.cause, func(t *testing.T) {
			var log logbook
			path := saved(t, noTokens)
			link := path + ".link" // every name of the store has the same lease
			must(t, os.Symlink(path, link))
			store := openUnwatched(t, link, log.options())
			for range 2 {
				install(t, path, entries, &mirror)
				must(t, leasefile.Write(path, valid))
				settle(t, store)
				if _, ok := store.TrySnapshot(); !ok || store.Status().LeaseLeft < 30*time.Minute {
					t.Fatalf("under a valid lease the status is %+v", store.Status())
				}

				test.spoil(path)
				if _, ok := store.TrySnapshot(); ok {
					t.Error("TrySnapshot answers")
				}
				_, err := store.Snapshot(t.Context())
				wantError(t, err, test.cause)
				wantError(t, store.Status().Err, test.cause)
				if lines := log.take(); errors.Is(err, fs.ErrNotExist) || strings.Count(lines, "no lease; every request is refused") != 1 {
					t.Errorf("got %v, and the log has\n%s", err, lines)
				}
			}

			install(t, path, entries, nil)
			must(t, leasefile.Remove(path))
			settle(t, store) // a host that has left needs no lease
		})
	}
}

func TestLeaseSampleIsReadAndWritten(t *testing.T) {
	boot := strings.TrimSpace(content(t, "/proc/sys/kernel/random/boot_id"))
	lease := strings.Replace(content(t, mirrorSample+".lease"), "6f1c2a9e-4b7d-4e35-9a08-d3c5e7f1b246", boot, 1)
	path := saved(t, content(t, mirrorSample))
	replaceFile(t, path+".lease", lease)
	_, err := openUnwatched(t, path, shadow.Options{}).Snapshot(t.Context())
	must(t, err)

	const century = 36525 * 24 * time.Hour
	must(t, leasefile.Write(path, leasefile.Lease{Fleet: "K3TQ7M2XW5HZRB4NDJ6YVCFGLA", Floor: 42, Deadline: century}))
	wantContent(t, path+".lease", lease)
}

func TestLeaseRunsOutByItself(t *testing.T) {
	path := saved(t, content(t, mirrorSample))
	deadline := leasefile.BootTime() + 200*time.Millisecond
	must(t, leasefile.Write(path, leasefile.Lease{Fleet: "K3TQ7M2XW5HZRB4NDJ6YVCFGLA", Floor: 42, Deadline: deadline}))
	store := openUnwatched(t, path, shadow.Options{})
	rig.Eventually(t, "the lease has run out", func() bool {
		asked := leasefile.BootTime()
		_, err := store.Snapshot(t.Context())
		if _, ok := store.TrySnapshot(); (ok || err == nil) && asked >= deadline || err != nil && leasefile.BootTime() < deadline {
			t.Fatalf("%v after the deadline: %v", asked-deadline, err)
		}
		return err != nil
	})
}
