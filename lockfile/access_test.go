package lockfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// Users and groups that need not exist. Each user's own group has the user's number.
const (
	owner    = 4001
	stranger = 4002
	readers  = 4100
)

func wantMode(t *testing.T, path string, want fs.FileMode) {
	t.Helper()
	if got := lstat(t, path).Mode(); got != want {
		t.Errorf("%s has mode %v, want %v", path, got, want)
	}
}

func wantOwner(t *testing.T, path string, uid, gid uint32) {
	t.Helper()
	if st := stat(lstat(t, path)); st.Uid != uid || st.Gid != gid {
		t.Errorf("%s belongs to %d:%d, want %d:%d", path, st.Uid, st.Gid, uid, gid)
	}
}

func wantDenied(t *testing.T, err error, cause string) {
	t.Helper()
	wantError(t, err, cause)
	if !errors.Is(err, fs.ErrPermission) {
		t.Errorf("%v is not fs.ErrPermission", err)
	}
	wantContent(t, "store", "old")
}

// enterSharedDirectory moves to where all may write, and "store" is owner's.
func enterSharedDirectory(t *testing.T) {
	t.Chdir(filepath.Dir(existing(t)))
	if os.Geteuid() != 0 || os.Chown("store", owner, readers) != nil {
		t.Skip("only root can act as other users")
	}
	must(t, os.Chmod(".", 0o777))
}

// updateAs updates "store" with the whole process acting as another user.
func updateAs(t *testing.T, uid int, groups ...int) error {
	gid := os.Getegid()
	original, err := os.Getgroups()
	must(t, err)
	defer func() { must(t, errors.Join(syscall.Seteuid(0), syscall.Setegid(gid), syscall.Setgroups(original))) }()
	must(t, errors.Join(syscall.Setgroups(groups), syscall.Setegid(uid), syscall.Seteuid(uid)))
	return Update(t.Context(), "store", appending("+new"))
}

func TestModesIgnoreTheUmask(t *testing.T) {
	for _, umask := range []int{0, 0o077, 0o277} {
		path := filepath.Join(t.TempDir(), "store")
		original := syscall.Umask(umask)
		err := Update(t.Context(), path, appending("new"))
		syscall.Umask(original)
		must(t, err)
		wantMode(t, path, 0o640)
		wantMode(t, path+".lock", 0o600)
	}
}

func TestModeSurvives(t *testing.T) {
	for _, mode := range []fs.FileMode{0o400, 0o600, 0o644, 0o660} {
		path := existing(t)
		must(t, errors.Join(os.Chmod(path, mode), os.WriteFile(path+".lock", nil, 0o600), os.Chmod(path+".lock", 0o666)))
		must(t, Update(t.Context(), path, appending("+new")))
		wantMode(t, path, mode)
		wantMode(t, path+".lock", 0o600)
	}
}

func TestOwnerCanEditAfterRoot(t *testing.T) {
	enterSharedDirectory(t)
	for _, uid := range []int{0, owner} {
		must(t, updateAs(t, uid, readers))
		wantOwner(t, "store", owner, readers)
		wantOwner(t, "store.lock", owner, readers)
	}
	wantContent(t, "store", "old+new+new")
}

func TestOwnerOutsideTheGroup(t *testing.T) {
	enterSharedDirectory(t)
	wantDenied(t, updateAs(t, owner), "you are not in its group, gid 4100")
	wantNames(t, ".", "store", "store.lock")

	// A setgid directory hands out the group, and then no chown is needed.
	must(t, errors.Join(os.Chown(".", owner, readers), os.Chmod(".", 0o750|fs.ModeSetgid)))
	must(t, updateAs(t, owner))
	wantOwner(t, "store", owner, readers)
}

func TestStrangerLeavesNoLockToShutTheOwnerOut(t *testing.T) {
	enterSharedDirectory(t)
	must(t, os.Chmod("store", 0o660))
	wantDenied(t, updateAs(t, stranger, readers), "only root and its owner, uid 4001, can change it")
	wantNames(t, ".", "store")
}

func TestLockOfAnEarlierOwner(t *testing.T) {
	for _, mode := range []fs.FileMode{0o600, 0o644} {
		t.Run(mode.String(), func(t *testing.T) {
			enterSharedDirectory(t)
			must(t, errors.Join(os.WriteFile("store.lock", nil, 0), os.Chmod("store.lock", mode), os.Chown("store.lock", stranger, stranger)))
			wantDenied(t, updateAs(t, owner, readers), "store.lock: permission denied: it belongs to uid 4002; have root chown it to uid 4001")

			must(t, updateAs(t, 0)) // any edit by root fixes it
			must(t, updateAs(t, owner, readers))
		})
	}
}

func TestUnwritableDirectory(t *testing.T) {
	enterSharedDirectory(t)
	must(t, os.Chmod(".", 0o755))
	wantDenied(t, updateAs(t, owner, readers), "cannot create the lock file")
	must(t, Update(t.Context(), "store", appending("")))
	wantDenied(t, updateAs(t, owner, readers), "cannot write in the directory")
}

// grantStranger sets u::rw, u:stranger:r, g::-, m::r, o::- as an ACL of path.
func grantStranger(t *testing.T, path, attribute string) []byte {
	const version, nobody = 2, 1<<32 - 1
	acl, err := binary.Append(binary.LittleEndian.AppendUint32(nil, version), binary.LittleEndian, []struct {
		Tag, Rights uint16
		ID          uint32
	}{{0x01, 6, nobody}, {0x02, 4, stranger}, {0x04, 0, nobody}, {0x10, 4, nobody}, {0x20, 0, nobody}})
	must(t, err)
	if err := unix.Setxattr(path, attribute, acl, 0); err != nil {
		t.Skipf("this filesystem takes no ACL: %v", err)
	}
	return acl
}

func TestACLSurvives(t *testing.T) {
	path := existing(t)
	want := grantStranger(t, path, aclName)
	must(t, Update(t.Context(), path, appending("+new")))

	got := make([]byte, len(want))
	if _, err := unix.Getxattr(path, aclName, got); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the ACL is %x, %v; want %x", got, err, want)
	}
}

func TestDirectoryACLLetsNobodyNewIn(t *testing.T) {
	path := existing(t)
	grantStranger(t, filepath.Dir(path), "system.posix_acl_default")
	must(t, Update(t.Context(), path, appending("+new")))
	if _, err := unix.Getxattr(path, aclName, nil); err != unix.ENODATA {
		t.Errorf("the file has gained an ACL: %v", err)
	}
}
