// Package leasefile writes the file that lets a host of a fleet answer from its
// mirror for a while. Package fleet renews it, and package shadow enforces it.
package leasefile

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/go-json-experiment/json"
	"golang.org/x/sys/unix"

	"github.com/tokend/tokend/shadow/internal/sidefile"
)

// A Lease says from which mirror a host may answer, and until when.
type Lease struct {
	Fleet    string        // the id that the mirror must have
	Floor    uint64        // the lowest sequence number that it may have
	Deadline time.Duration // by the clock of [BootTime], in this boot
}

// Stored is a Lease as it is in the file.
type Stored struct {
	Boot     string `json:"boot"`
	Fleet    string `json:"fleet"`
	Floor    uint64 `json:"floor"`
	Deadline int64  `json:"deadline_ns"`
}

// BootTime returns the time since the machine started. Unlike Go's monotonic
// clock it counts a suspend, and unlike the wall clock it cannot be set. It is
// the same in every time namespace, since sync and the daemon need not share one.
func BootTime() time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_BOOTTIME, &now); err != nil {
		panic("cannot read CLOCK_BOOTTIME: " + err.Error()) // every kernel that Go supports has it
	}
	offset, _ := bootOffset() // if that fails so does BootID, and no lease is written or valid
	return time.Duration(now.Nano()) - offset
}

// bootOffset returns how far this process's time namespace moves CLOCK_BOOTTIME.
var bootOffset = sync.OnceValues(func() (time.Duration, error) {
	const file = "/proc/self/timens_offsets"
	text, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) { // the kernel has no time namespaces
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	// The second line is that of the boot clock. Early kernels number the clocks, and later ones name them.
	var clock string
	var seconds, nanoseconds time.Duration
	if _, err := fmt.Sscan(string(text), &clock, &seconds, &nanoseconds, &clock, &seconds, &nanoseconds); err != nil {
		return 0, fmt.Errorf("%s: %w", file, err)
	}
	return seconds*time.Second + nanoseconds, nil
})

// BootID returns the kernel's random id for this boot. It fails if BootTime cannot be trusted.
var BootID = sync.OnceValues(func() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	_, offsetErr := bootOffset()
	return strings.TrimSpace(string(id)), cmp.Or(err, offsetErr)
})

// Write replaces the lease of the store at path. Only one caller at a time
// may write a store's lease. The file is not synced, since no lease is valid
// after a reboot; the next write of the store makes its existence durable.
func Write(path string, lease Lease) error {
	boot, err := BootID()
	if err != nil {
		return err
	}
	text, err := json.Marshal(Stored{boot, lease.Fleet, lease.Floor, int64(lease.Deadline)})
	if err != nil {
		return err
	}
	target := sidefile.Path(path, sidefile.Lease)
	temp := target + ".tokend-tmp"
	os.Remove(temp) // a dead writer's; if it stays, creating it fails
	f, err := os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(append(text, '\n'))
	// It holds no secret, and whoever reads the store must be able to read it.
	if err := errors.Join(err, f.Chmod(0o644), f.Close()); err != nil {
		return err
	}
	return os.Rename(temp, target)
}

// Remove removes the lease of the store at path, if it has one.
func Remove(path string) error {
	if err := os.Remove(sidefile.Path(path, sidefile.Lease)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
