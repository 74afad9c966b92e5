package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/shadow"
)

// statusTimeout is how long a mere warning waits for a daemon's answer.
const statusTimeout = time.Second

// reduceGC is for a verb that parses the store once and exits. Nearly all
// that it allocates stays in use, so collecting at Go's usual pace frees little.
func reduceGC() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(1000)
	}
}

func readStore(c *cli.Context) (*shadow.Snapshot, error) {
	snapshot, err := shadow.Read(c.String("file"))
	return snapshot, explainStore(err)
}

// otherStore returns the file that the daemon serves, if one can be reached and that is not --file.
func otherStore(c *cli.Context) string {
	ctx, cancel := context.WithTimeout(c.Context, statusTimeout)
	defer cancel()
	daemon := client.New(c.String("socket"))
	defer daemon.Close()
	if status, err := daemon.Status(ctx); err == nil && !samePath(status.File, c.String("file")) {
		return status.File
	}
	return ""
}

// warnOfOtherStore takes the result of otherStore.
func warnOfOtherStore(c *cli.Context, other, consequence string) {
	if other != "" {
		warn(fmt.Sprintf("the daemon at %s serves %s, so %s", c.String("socket"), other, consequence))
	}
}

func explainStore(err error) error {
	switch _, explained := errors.AsType[hinted](err); {
	case explained:
	case errors.Is(err, fs.ErrNotExist):
		return hinted{err, "name the store with --file or TOKEND_FILE, or make one with `tokend init`"}
	case errors.Is(err, fs.ErrPermission):
		return hinted{err, "run this as root or as the store's owner"}
	case errors.Is(err, shadow.ErrMirror):
		return hinted{err, "this host is in no fleet: run `tokend fleet join`, or `tokend fleet leave --force` for an ordinary store"}
	case errors.Is(err, shadow.ErrNoSuchID):
		return hinted{err, "`tokend list` shows the ids, and letter case counts; `tokend show --secret-stdin` finds a token's id"}
	}
	return err
}

// samePath reports whether two paths lead to one name in one directory. It
// does not compare the files, since every edit puts a new one there.
func samePath(a, b string) bool {
	split := func(path string) (fs.FileInfo, string) {
		if resolved, err := filepath.EvalSymlinks(path); err == nil {
			path = resolved
		}
		dir, _ := os.Stat(filepath.Dir(path)) // nil is the same as nothing
		return dir, filepath.Base(path)
	}
	dirA, nameA := split(a)
	dirB, nameB := split(b)
	return a == b || nameA == nameB && os.SameFile(dirA, dirB)
}
