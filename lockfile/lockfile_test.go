package lockfile

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// existing returns the path of a new file that holds "old".
func existing(t *testing.T) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "store")
	must(t, os.WriteFile(path, []byte("old"), 0o640))
	return path
}

// appending is a change that adds text to the file.
func appending(text string) func(*os.File) ([]byte, error) {
	return func(current *os.File) ([]byte, error) {
		if current == nil {
			return []byte(text), nil
		}
		data, err := io.ReadAll(current)
		return append(data, text...), err
	}
}

func wantContent(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s holds %q, %v; want %q", path, got, err, want)
	}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got error %v, want one with %q", err, want)
	}
}

func wantNames(t *testing.T, dir string, want ...string) {
	t.Helper()
	names, err := fs.Glob(os.DirFS(dir), "*")
	if err != nil || !slices.Equal(names, want) {
		t.Errorf("the directory holds %q, %v; want %q", names, err, want)
	}
}

func lstat(t *testing.T, path string) fs.FileInfo {
	t.Helper()
	info, err := os.Lstat(path)
	must(t, err)
	return info
}

func TestReaderKeepsTheOldFileWhole(t *testing.T) {
	path := existing(t)
	reader, err := os.Open(path)
	must(t, err)
	defer reader.Close()

	must(t, Update(t.Context(), path, appending("+new")))
	wantContent(t, path, "old+new")
	wantNames(t, filepath.Dir(path), "store", "store.lock")
	if data, _ := io.ReadAll(reader); string(data) != "old" {
		t.Errorf("an earlier reader got %q", data)
	}
}

func TestNilOrErrorLeavesTheFile(t *testing.T) {
	for data, failure := range map[string]error{"": nil, "new": errors.New("no")} {
		path := existing(t)
		before := lstat(t, path)
		err := Update(t.Context(), path, func(*os.File) ([]byte, error) { return append([]byte(nil), data...), failure })
		if after := lstat(t, path); err != failure || !os.SameFile(before, after) || stat(before).Ctim != stat(after).Ctim {
			t.Errorf("got %v, want %v and an untouched file", err, failure)
		}
	}
}

func TestSymlinksStay(t *testing.T) {
	// Each tree has the directories a/b and other, and DIR stands for its root.
	tests := []struct {
		name         string
		links        map[string]string
		path, target string
	}{
		{"absolute", map[string]string{"link": "DIR/other/store"}, "link", "other/store"},
		{"relative to the link", map[string]string{"a/b/link": "../../other/store"}, "a/b/link", "other/store"},
		{"chain", map[string]string{"link": "a/next", "a/next": "b/last", "a/b/last": "DIR/other/store"}, "link", "other/store"},
		{"dots after a linked directory", map[string]string{"dir": "a/b"}, "dir/../store", "a/store"},
		{"dots within a link", map[string]string{"dir": "a/b", "link": "dir/../store"}, "link", "a/store"},
	}
	for _, test := range tests {
		t.Run(test.name, func(t *testing.T) {
			dir := t.TempDir()
			t.Chdir(dir)
			must(t, errors.Join(os.MkdirAll("a/b", 0o755), os.Mkdir("other", 0o755)))
			for link, to := range test.links {
				must(t, os.Symlink(strings.Replace(to, "DIR", dir, 1), link))
			}
			must(t, Update(t.Context(), test.path, appending("dangling")))
			must(t, Update(t.Context(), dir+"/"+test.path, appending(", then not")))

			wantContent(t, test.target, "dangling, then not")
			wantContent(t, test.target+".lock", "")
			for link := range test.links {
				if lstat(t, link).Mode().Type() != fs.ModeSymlink {
					t.Errorf("%s is no longer a symlink", link)
				}
			}
		})
	}
}

func TestUnusablePaths(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, errors.Join(os.Mkdir("dir", 0o755), syscall.Mkfifo("fifo", 0o600), os.Symlink("loop", "loop"), os.Symlink("gone/x", "lost")))
	for path, want := range map[string]string{
		"":       "path is empty",
		"dir":    "not a regular file",
		"dir/":   "not a regular file",
		"fifo":   "not a regular file",
		"loop":   "too many levels of symbolic links",
		"gone/x": "cannot open the directory",
		"lost":   "cannot open the directory",
	} {
		wantError(t, Update(t.Context(), path, appending("new")), want)
	}
	wantNames(t, ".", "dir", "fifo", "loop", "lost")
}

func TestOutsideChangeStands(t *testing.T) {
	longAgo := time.Unix(1e9, 0)
	for name, meddle := range map[string]func() error{
		"rewritten": func() error { return os.WriteFile("store", []byte("its"), 0o640) },
		"replaced":  func() error { return os.Rename("twin", "store") },
		"removed":   func() error { return os.Remove("store") },
		"relinked":  func() error { return errors.Join(os.Remove("link"), os.Symlink("twin", "link")) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(filepath.Dir(existing(t)))
			must(t, errors.Join(os.WriteFile("twin", []byte("its"), 0o640), os.Symlink("store", "link"),
				os.Chtimes("store", longAgo, longAgo), os.Chtimes("twin", longAgo, longAgo)))

			err := Update(t.Context(), "link", func(*os.File) ([]byte, error) { return []byte("ours"), meddle() })
			if !errors.Is(err, ErrChanged) {
				t.Errorf("got %v, want ErrChanged", err)
			}
			if name != "removed" {
				wantContent(t, "link", "its")
			}
			if litter, _ := filepath.Glob("*" + tempSuffix); litter != nil {
				t.Errorf("left %q behind", litter)
			}
		})
	}
}

func TestOutsideCreationStands(t *testing.T) {
	path := filepath.Join(t.TempDir(), "store")
	err := Update(t.Context(), path, func(*os.File) ([]byte, error) {
		return []byte("ours"), os.WriteFile(path, []byte("its"), 0o640)
	})
	if !errors.Is(err, ErrChanged) {
		t.Errorf("got %v, want ErrChanged", err)
	}
	wantContent(t, path, "its")
}

func TestLitterIsRemovedAndNotFollowed(t *testing.T) {
	path, bystander := existing(t), existing(t)
	must(t, os.WriteFile(path+tempSuffix, []byte("half a fi"), 0o600))
	must(t, Update(t.Context(), path, func(*os.File) ([]byte, error) { return nil, nil }))
	wantNames(t, filepath.Dir(path), "store", "store.lock")

	must(t, os.Symlink(bystander, path+tempSuffix))
	must(t, Update(t.Context(), path, appending("+new")))
	wantContent(t, path, "old+new")
	wantContent(t, bystander, "old")
}
