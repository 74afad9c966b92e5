package shadow

// Some mounts hide a change from stat, which would leave a revoked token working.
// This file finds them, so that a Store can refuse to answer.

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// remoteFilesystems may answer from a cache. AT_STATX_FORCE_SYNC is no cure: it
// renews a file's times, but not its cached bytes or the names that lead to it.
var remoteFilesystems = map[uint32]string{
	unix.NFS_SUPER_MAGIC: "NFS", unix.FUSE_SUPER_MAGIC: "FUSE", unix.V9FS_MAGIC: "9p", unix.CEPH_SUPER_MAGIC: "CephFS",
	unix.CIFS_SUPER_MAGIC: "SMB", unix.SMB2_SUPER_MAGIC: "SMB", unix.SMB_SUPER_MAGIC: "SMB",
	unix.AFS_SUPER_MAGIC: "AFS", unix.AFS_FS_MAGIC: "AFS", unix.CODA_SUPER_MAGIC: "Coda",
	0x0bd00bd0: "Lustre", 0x47504653: "GPFS", 0x19830326: "BeeGFS", 0x20030528: "OrangeFS", 0x786f4256: "vboxsf",
}

// refuseRemote also looks at the directory, in case path is a symlink there.
func refuseRemote(path string) error {
	dir, _ := filepath.Split(path)
	for _, name := range []string{path, dir} {
		var fs unix.Statfs_t
		if err := unix.Statfs(name, &fs); err != nil {
			return err
		}
		if kind := remoteFilesystems[uint32(fs.Type)]; kind != "" {
			return fmt.Errorf("it is on %s, whose cache can hide a revocation; "+
				"move it to a local disk, or accept that delay with --allow-remote-fs", kind)
		}
	}
	return nil
}

var errMountReplaced = errors.New("it is in a mount whose source has been replaced or moved, " +
	"so edits no longer arrive; restart the container, and mount a directory that stays in place")

// A bindMount shows a file or directory from elsewhere, as `docker run -v` does. It
// stays on its source when that is replaced, and only its root in mountinfo tells.
// The nil bindMount stands for any other mount.
type bindMount struct {
	id, point string
	inode     uint64 // of point, since ids are reused
	root      string // the path of the source, as it was first seen

	confirmed atomic.Pointer[confirmation]
}

// A confirmation says that the source was in place while the mount point had a stat.
type confirmation struct {
	stat fileStat
	at   time.Time
}

// mountOf returns the bind mount that f is in, which is earlier if it is still the same.
func mountOf(f *os.File, earlier *bindMount) (*bindMount, error) {
	fdinfo, err := os.ReadFile(fmt.Sprint("/proc/self/fdinfo/", f.Fd()))
	_, id, _ := strings.Cut(string(fdinfo), "mnt_id:\t")
	id, _, _ = strings.Cut(id, "\n")
	m := &bindMount{id: id}
	if err == nil {
		m.root, m.point, err = readMountinfo(id)
	}
	switch {
	case err != nil && (earlier != nil || isMountPoint(f)):
		return earlier, fmt.Errorf("it is in a mount, and cannot tell whether its source is still in place: %v", err)
	case err != nil || m.root == "" || m.root == "/" || m.point == "/":
		return nil, nil
	}
	stat, err := statPath(m.point)
	if m.inode = stat.inode; err != nil || earlier != nil && earlier.id == m.id && earlier.inode == m.inode {
		return earlier, err
	}
	return m, nil
}

// isReplaced costs one stat. Moving or removing the source changes its ctime. Moving
// one of its parents does not, so a confirmation lasts for a second at most.
func (m *bindMount) isReplaced() bool {
	if m == nil {
		return false
	}
	tick := fileClock()
	stat, err := statPath(m.point)
	if c := m.confirmed.Load(); err == nil && c != nil && c.stat == stat && time.Since(c.at) < time.Second {
		return false
	}
	if root, _, _ := readMountinfo(m.id); root != m.root || strings.HasSuffix(root, "//deleted") {
		m.confirmed.Store(nil)
		return true
	}
	// A rename sets the ctime before mountinfo shows it, and a second change could get the same ctime.
	if time.Duration(tick.Nano()-stat.ctime.Nano()) > stat.settlingTime() {
		m.confirmed.Store(&confirmation{stat, time.Now()})
	}
	return false
}

var unescapeMountinfo = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace

// readMountinfo returns the root and the mount point of a mount, which are empty if it is not listed.
func readMountinfo(id string) (root, point string, err error) {
	f, err := os.Open("/proc/self/mountinfo")
	if err != nil {
		return "", "", err
	}
	defer f.Close()
	lines := bufio.NewScanner(f)
	lines.Buffer(nil, 1<<20) // an overlay lists all its layers
	for lines.Scan() {
		if fields := strings.SplitN(lines.Text(), " ", 6); len(fields) == 6 && fields[0] == id {
			return fields[3], unescapeMountinfo(fields[4]), nil
		}
	}
	return "", "", lines.Err()
}

// isMountPoint reports whether f is itself mounted.
func isMountPoint(f *os.File) bool {
	var st unix.Statx_t
	err := unix.Statx(int(f.Fd()), "", unix.AT_EMPTY_PATH, 0, &st)
	return err == nil && st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}
