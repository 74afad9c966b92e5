package shadow

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"
)

// rearmInterval is how often the watch is checked, and retried if it has failed.
const rearmInterval = time.Second

// startWatching reloads in the background when the file changes. Only speed and a timely
// log depend on it: events come late, and on some filesystems never.
func (s *Store) startWatching(interval time.Duration) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	s.stopWatching = func() {
		cancel()
		<-done
	}
	go func() {
		defer close(done)
		tick := time.NewTicker(interval)
		defer tick.Stop()
		for failing := false; ctx.Err() == nil; {
			err := s.watch(ctx, tick.C, func() { failing = false })
			if err != nil && !failing {
				s.log.Warn("cannot watch the file and will keep trying; answers stay correct meanwhile",
					"file", s.path, "error", err.Error())
			}
			if failing = err != nil; failing {
				select {
				case <-tick.C:
					_, _ = s.current(ctx)
				case <-ctx.Done():
				}
			}
		}
	}()
}

// watch follows events until ctx is done, or the path leads through other
// directories, or the watcher fails. It watches directories because a watch on
// the file ends with the first rename. It calls armed once they are watched.
func (s *Store) watch(ctx context.Context, tick <-chan time.Time, armed func()) error {
	watcher, err := fsnotify.NewBufferedWatcher(64)
	if err != nil {
		return err
	}
	defer watcher.Close()
	resolved := resolvePath(s.path)
	for _, dir := range resolved.dirs {
		if err := watcher.Add(dir); errors.Is(err, os.ErrNotExist) {
			return nil // gone since resolvePath looked
		} else if err != nil {
			return err
		}
	}
	armed()
	for written := false; resolved.equal(resolvePath(s.path)); {
		// A bad file is logged where it is loaded.
		if written {
			s.Reload() // a slow write can end without changing the file's size or times
		} else {
			_, _ = s.current(ctx)
		}
		var again bool
		if written, again, err = resolved.await(ctx, watcher, tick); !again {
			return err
		}
	}
	return nil
}

// await waits for a tick or for an event that may concern the file, and then takes
// the events that are queued behind it. It reports whether the file was written in
// place, and whether the watch can go on.
func (r resolvedPath) await(
	ctx context.Context, watcher *fsnotify.Watcher, tick <-chan time.Time,
) (written, again bool, err error) {
	for concerned := false; !concerned || len(watcher.Events) > 0; {
		select {
		case <-ctx.Done():
			return false, false, nil
		case <-tick:
			return written, true, nil
		case err := <-watcher.Errors:
			return false, false, err
		case event := <-watcher.Events:
			if slices.Contains(r.dirs, event.Name) && event.Has(fsnotify.Remove|fsnotify.Rename) {
				return false, false, nil
			}
			isFile := filepath.Clean(event.Name) == r.file
			written = written || isFile && event.Has(fsnotify.Write)
			// Writes to other files, such as a writer's temporary one, cannot change where the path leads.
			concerned = concerned || isFile || event.Has(fsnotify.Create|fsnotify.Remove|fsnotify.Rename)
		}
	}
	return written, true, nil
}

// A resolvedPath is where a path leads at one moment.
type resolvedPath struct {
	file string   // with symlinks resolved; empty if there is none
	dirs []string // those of the path and of file, or their nearest parents that exist
	// inodes show when one of dirs has been replaced by a directory of the same name. No
	// event reports that if a parent is renamed or some process keeps a removed directory in
	// use.
	inodes []inode
}

type inode struct{ device, number uint64 }

func resolvePath(path string) resolvedPath {
	var r resolvedPath
	r.dirs = []string{nearestDir(path)}
	if file, err := filepath.EvalSymlinks(path); err == nil {
		r.file = file
		r.dirs = slices.Compact(append(r.dirs, filepath.Dir(file)))
	}
	for _, dir := range r.dirs {
		var st unix.Stat_t
		_ = unix.Stat(dir, &st) // one that has just gone counts as inode 0
		r.inodes = append(r.inodes, inode{uint64(st.Dev), st.Ino})
	}
	return r
}

func (r resolvedPath) equal(other resolvedPath) bool {
	return r.file == other.file && slices.Equal(r.dirs, other.dirs) && slices.Equal(r.inodes, other.inodes)
}

func nearestDir(path string) string {
	for {
		path = filepath.Dir(path)
		if dir, err := filepath.EvalSymlinks(path); err == nil {
			return dir
		} else if path == "/" {
			return path
		}
	}
}
