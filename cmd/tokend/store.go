package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/shadow"
)

// statusPatience is how long a mere warning waits for a daemon's answer.
const statusPatience = time.Second

func readStore(c *cli.Context) (*shadow.Snapshot, error) {
	snapshot, err := shadow.Read(c.String("file"))
	return snapshot, explainStore(err)
}

// afterEdit turns the outcome of any change to the store into the verb's own.
func afterEdit(c *cli.Context, err error) error {
	if err != nil {
		return explainStore(err)
	}
	warnOfOtherStore(c, "it does not see this edit of "+c.String("file"))
	return nil
}

// warnOfOtherStore speaks up if a daemon can be reached and does not serve --file.
func warnOfOtherStore(c *cli.Context, consequence string) {
	ctx, cancel := context.WithTimeout(c.Context, statusPatience)
	defer cancel()
	daemon := client.New(c.String("socket"))
	defer daemon.Close()
	if status, err := daemon.Status(ctx); err == nil && !samePlace(status.File, c.String("file")) {
		warn(fmt.Sprintf("the daemon at %s serves %s, so %s", c.String("socket"), status.File, consequence))
	}
}

func explainStore(err error) error {
	switch _, explained := errors.AsType[hinted](err); {
	case explained:
	case errors.Is(err, fs.ErrNotExist):
		return hinted{err, "name the store with --file or TOKEND_FILE, or make one with `tokend init`"}
	case errors.Is(err, fs.ErrPermission):
		return hinted{err, "run this as root or as the store's owner"}
	case errors.Is(err, shadow.ErrNoSuchID):
		return hinted{err, "`tokend list` shows the ids; letter case counts"}
	}
	return err
}

// getToken is [shadow.Draft.Get] with advice.
func getToken(d *shadow.Draft, id string) (shadow.Token, error) {
	t, err := d.Get(id)
	if errors.Is(err, shadow.ErrLocked) {
		err = hinted{err, "a locked entry accepts nothing; mend it with `tokend edit`, or remove it with `tokend delete`"}
	}
	return t, err
}

// samePlace reports whether two paths lead to one name in one directory. It
// does not compare the files, since every edit puts a new one there.
func samePlace(a, b string) bool {
	place := func(path string) (fs.FileInfo, string) {
		if resolved, err := filepath.EvalSymlinks(path); err == nil {
			path = resolved
		}
		dir, _ := os.Stat(filepath.Dir(path)) // nil is the same as nothing
		return dir, filepath.Base(path)
	}
	dirA, nameA := place(a)
	dirB, nameB := place(b)
	return a == b || nameA == nameB && os.SameFile(dirA, dirB)
}

// warnIfUnusable tells of a token that was just written and still gets nobody in.
func warnIfUnusable(t shadow.Token) {
	if t.Disabled {
		warn(shadow.Quote(t.ID) + " is disabled; to switch it on: " + commandFor("enable", t.ID))
	}
	if !t.Expires.IsZero() && !time.Now().Before(t.Expires) {
		warn(shadow.Quote(t.ID) + " expired at " + formatTime(t.Expires))
	}
}
