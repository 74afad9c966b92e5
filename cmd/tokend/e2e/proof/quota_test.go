package proof

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func TestFullStateDiskStopsOnlyTokensWithAQuota(t *testing.T) {
	disk, box := privateDisk(t), newHost(t)
	box.StateDir = disk + "/store"
	paid, free := box.Must("create", "paid", "--quota", "3/total"), box.Must("create", "free")
	daemon := box.StartDaemon()
	box.WantVerdict(paid, 200)
	must(t, daemon.Stop()) // which empties the write-ahead log, so that the next write needs room

	daemon = box.StartDaemon()
	box.WantVerdict(free, 200)
	if err := os.WriteFile(disk+"/filler", make([]byte, 1<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("filling the disk: %v", err)
	}
	box.WantVerdict(paid, 503)
	box.WantVerdict(free, 200)
	metrics := box.MustMetrics()
	if metrics["tokend_usage_healthy"] != 0 || metrics["tokend_usage_write_failures_total"] == 0 ||
		metrics["tokend_quota_grant_failures_total"] == 0 {
		t.Errorf("the metrics do not show it: %v", metrics)
	}
	if status := box.Must("status"); !strings.Contains(status, "disk is full") {
		t.Errorf("the status does not say why:\n%s", status)
	}

	must(t, os.Remove(disk+"/filler"))
	rig.Eventually(t, "a grant", func() bool { return box.Verdict(paid) == 200 })
	box.WantVerdict(paid, 200)
	box.WantVerdict(paid, 429)
	if metrics := box.MustMetrics(); metrics["tokend_quota_grants_total"] != 2 || metrics["tokend_usage_healthy"] != 1 {
		t.Errorf("the metrics after the disk has room again: %v", metrics)
	}
	must(t, daemon.Stop())
	if usage := box.Must("usage", "--csv"); !strings.Contains(usage, "\npaid,,3,3,") || !strings.Contains(usage, "\nfree,,2,2,0") {
		t.Errorf("counts were lost:\n%s", usage)
	}
}

// The management API's unit sees the state directory through a read-only mount.
func TestUsageIsReadOnAReadOnlyMountHoweverTheDaemonEnded(t *testing.T) {
	disk, box := privateDisk(t), newHost(t)
	box.StateDir = disk + "/store"
	view := t.TempDir()
	must(t, syscall.Mount(box.StateDir, view, "", syscall.MS_BIND, ""))
	t.Cleanup(func() { must(t, syscall.Unmount(view, syscall.MNT_DETACH)) })
	must(t, syscall.Mount("", view, "", syscall.MS_BIND|syscall.MS_REMOUNT|syscall.MS_RDONLY, ""))
	shows := func(row string) bool { return strings.HasSuffix(box.Must("usage", "--csv", "--state-dir", view), row) }

	token := box.Must("create", "ci", "--quota", "2/total")
	daemon := box.StartDaemon()
	box.WantVerdict(token, 200)
	rig.Eventually(t, "the request in the usage", func() bool { return shows("\nci,,1,1,0") })
	must(t, daemon.Signal(syscall.SIGKILL))
	_ = daemon.Wait() // it was killed
	if !shows("\nci,,1,1,0") {
		t.Error("the crash lost what was shown")
	}
	daemon = box.StartDaemon()
	box.WantVerdict(token, 200)
	box.WantVerdict(token, 429)
	must(t, daemon.Stop())
	if !shows("\nci,,2,2,1") {
		t.Error("a clean stop lost counts")
	}
}
