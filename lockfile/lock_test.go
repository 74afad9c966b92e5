package lockfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

func TestConcurrentWritersLoseNothing(t *testing.T) {
	const writers, rounds = 20, 3
	path := filepath.Join(t.TempDir(), "store")
	var group sync.WaitGroup
	for range writers {
		group.Go(func() {
			for range rounds {
				if err := Update(t.Context(), path, appending("x")); err != nil {
					t.Error(err)
				}
			}
		})
	}
	group.Wait()
	wantContent(t, path, strings.Repeat("x", writers*rounds))
}

// holdLock takes the lock as another program would, with a bare flock(2).
func holdLock(t *testing.T, path string) io.Closer {
	f, err := os.Create(path + ".lock")
	must(t, err)
	t.Cleanup(func() { f.Close() })
	must(t, syscall.Flock(int(f.Fd()), syscall.LOCK_EX))
	return f
}

func TestWaitingForTheLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := existing(t)
		holder := holdLock(t, path)

		start := time.Now()
		wantError(t, Update(t.Context(), path, appending("+late")), "store.lock: another writer has held it for 10s")
		if waited := time.Since(start); waited != 10*time.Second {
			t.Errorf("gave up after %v", waited)
		}

		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		if err := Update(ctx, path, appending("+cancelled")); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v, want context.Canceled", err)
		}

		time.AfterFunc(9*time.Second, func() {
			if err := errors.Join(os.WriteFile(path, []byte("holder's"), 0o640), holder.Close()); err != nil {
				t.Error(err)
			}
		})
		must(t, Update(t.Context(), path, appending("+patient")))
		wantContent(t, path, "holder's+patient")
	})
}

func TestWritersWaitWhileTheLockChangesHands(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const writers = 5
		path := existing(t)
		var group sync.WaitGroup
		for i := range writers {
			group.Go(func() {
				err := Update(t.Context(), path, func(current *os.File) ([]byte, error) {
					// File times follow the real clock, which must tick between two holders.
					_ = syscall.Nanosleep(&syscall.Timespec{Nsec: int64(25 * time.Millisecond)}, nil)
					time.Sleep(9 * time.Second)
					if i > 0 {
						return nil, nil // a holder that writes nothing counts too
					}
					return appending("+new")(current)
				})
				if err != nil {
					t.Error(err)
				}
			})
		}
		group.Wait()
		wantContent(t, path, "old+new")
	})
}

func TestTouchOrChmodDuringAnUpdateIsNoChange(t *testing.T) {
	path := existing(t)
	must(t, Update(t.Context(), path, func(current *os.File) ([]byte, error) {
		must(t, errors.Join(os.Chtimes(path, time.Time{}, time.Unix(1, 0)), os.Chmod(path, 0o600)))
		return appending("+new")(current)
	}))
	wantContent(t, path, "old+new")
	wantMode(t, path, 0o600)
}

func TestPlantedLockIsRefused(t *testing.T) {
	for name, plant := range map[string]func(lock string) error{
		"symlink":          func(lock string) error { return os.Symlink("bystander", lock) },
		"dangling symlink": func(lock string) error { return os.Symlink("absent", lock) },
		"hard link":        func(lock string) error { return os.Link("bystander", lock) },
		"FIFO":             func(lock string) error { return syscall.Mkfifo(lock, 0o600) },
		"directory":        func(lock string) error { return os.Mkdir(lock, 0o700) },
		"file with data":   func(lock string) error { return os.WriteFile(lock, []byte("data"), 0o644) },
		"socket": func(lock string) error {
			listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: lock})
			must(t, err)
			listener.SetUnlinkOnClose(false)
			return listener.Close()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(filepath.Dir(existing(t)))
			must(t, errors.Join(os.WriteFile("bystander", nil, 0o600), os.Chmod("bystander", 0o644), plant("store.lock")))

			wantError(t, Update(t.Context(), "store", appending("+new")), "store.lock: it is not an empty regular file with one name")
			wantContent(t, "store", "old")
			wantNames(t, ".", "bystander", "store", "store.lock")
			wantMode(t, "bystander", 0o644)
		})
	}
}

func TestKilledWriterLeavesAWholeFile(t *testing.T) {
	const size, variable = 256 << 10, "LOCKFILE_TEST_WRITE_TO"
	if path := os.Getenv(variable); path != "" {
		for round := range byte(200) {
			must(t, Update(t.Context(), path, func(*os.File) ([]byte, error) {
				fmt.Print(".")
				return bytes.Repeat([]byte{round}, size), nil
			}))
		}
		return
	}

	path := filepath.Join(t.TempDir(), "store")
	for rounds := 2; rounds < 8; rounds++ {
		writer := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		writer.Env = append(os.Environ(), variable+"="+path)
		progress, err := writer.StdoutPipe()
		must(t, errors.Join(err, writer.Start()))
		_, err = io.ReadFull(progress, make([]byte, rounds))
		must(t, errors.Join(err, writer.Process.Kill()))
		_ = writer.Wait() // it reports the kill

		data, err := os.ReadFile(path)
		if err != nil || len(data) != size || bytes.Count(data, data[:1]) != size {
			t.Fatalf("the file is torn: %d bytes, %v", len(data), err)
		}
		must(t, Update(t.Context(), path, appending("")))
		wantNames(t, filepath.Dir(path), "store", "store.lock")
	}
}
