package history

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/tokend/tokend/shadow/internal/sidefile"
)

const (
	defaultCap = 256 << 20
	fileMode   = 0o600
	// A planted symlink or FIFO must neither redirect nor block a writer that is root.
	writeFlags = os.O_RDWR | os.O_CREATE | syscall.O_NOFOLLOW | syscall.O_NONBLOCK

	flockTimeout = 5 * time.Second
	bufferSize   = 256 << 10
)

// A File is the history of one store. The file need not exist.
type File struct {
	Store string // the store's path
	Cap   int64  // in bytes; zero for 256 MiB
}

// Path returns the file's path.
func (f File) Path() string { return sidefile.Path(f.Store, sidefile.History) }

// A DamageError names a line that is not as tokend wrote it.
type DamageError struct {
	Path string
	Line int
}

func (e *DamageError) Error() string { return fmt.Sprintf("%s: line %d is damaged", e.Path, e.Line) }

// Append adds lines durably, or else none of them.
func (f File) Append(lines []byte) error {
	return f.locked(func(file *os.File) error { return f.appendTo(file, lines) })
}

// MarkLost notes that an edit was stored without its lines. Since the history
// cannot be written, the note is an empty file beside it, until the next append.
func (f File) MarkLost() {
	if file, err := os.OpenFile(sidefile.Path(f.Store, sidefile.HistoryLost), writeFlags, fileMode); err == nil {
		file.Close()
		_ = f.syncDir()
	}
}

func (f File) markedLost() bool {
	_, err := os.Lstat(sidefile.Path(f.Store, sidefile.HistoryLost))
	return err == nil
}

// locked runs do with the file open and under its flock. It makes a missing file.
func (f File) locked(do func(*os.File) error) error {
	file, err := f.openLocked(f.Path(), flockTimeout)
	if err == nil {
		defer file.Close()
		err = do(file)
	}
	if err != nil {
		return fmt.Errorf("cannot write the history: %w", err)
	}
	return nil
}

var errHeld = errors.New("another writer holds its flock")

// openLocked returns the file that is at path once its flock is held.
func (f File) openLocked(path string, timeout time.Duration) (*os.File, error) {
	for deadline := time.Now().Add(timeout); ; time.Sleep(2 * time.Millisecond) {
		file, err := os.OpenFile(path, writeFlags, fileMode)
		if err != nil {
			return nil, err
		}
		if err = syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err == nil {
			err = f.adopt(file)
		}
		if err == nil {
			return file, nil
		}
		file.Close()
		if err != syscall.EWOULDBLOCK {
			return nil, err
		} else if time.Now().After(deadline) {
			return nil, fmt.Errorf("%s: %w", path, errHeld)
		}
	}
}

// adopt gives file its mode, and hands it to the store's owner, whom a file of
// root's would shut out. It fails with EWOULDBLOCK if file was replaced meanwhile.
func (f File) adopt(file *os.File) error {
	var opened, named, store syscall.Stat_t
	switch err := syscall.Fstat(int(file.Fd()), &opened); {
	case err != nil:
		return err
	case syscall.Lstat(file.Name(), &named) != nil || named.Ino != opened.Ino:
		return syscall.EWOULDBLOCK
	case opened.Mode&syscall.S_IFMT != syscall.S_IFREG || opened.Nlink > 1:
		return fmt.Errorf("%s is not a regular file with one name", file.Name())
	}
	if syscall.Stat(f.Store, &store) == nil && store.Uid != opened.Uid {
		if err := file.Chown(int(store.Uid), -1); err != nil {
			return err
		}
	}
	if opened.Mode&0o777 != fileMode {
		return file.Chmod(fileMode)
	}
	return nil
}

func (f File) appendTo(file *os.File, lines []byte) error {
	last, end, err := lastLine(file)
	if err != nil {
		return err
	}
	var start []byte
	if len(last) > 0 && !bytes.HasSuffix(last, []byte("\n")) {
		if isTorn(last) {
			end -= int64(len(last))
			err = file.Truncate(end)
		} else {
			start = []byte("\n")
		}
	}
	lost := f.markedLost()
	if lost {
		start = append(start, lostText+"\n"...)
	}
	if len(start) > 0 {
		lines = append(start, lines...)
	}
	if err == nil {
		_, err = file.WriteAt(lines, end)
	}
	if err = cmp.Or(err, file.Sync()); err == nil && end == 0 {
		err = f.syncDir()
	}
	if err != nil {
		_ = file.Truncate(end) // if this fails too, the lines are those of an edit that was not made
	} else if lost {
		_ = os.Remove(sidefile.Path(f.Store, sidefile.HistoryLost))
	}
	return err
}

// lastLine returns the file's size and its last line, with the line end if there
// is one. Of a very long line it returns the end.
func lastLine(file *os.File) (line []byte, size int64, err error) {
	if size, err = file.Seek(0, io.SeekEnd); err != nil || size == 0 {
		return nil, 0, err
	}
	line = make([]byte, min(size, maxTorn+1))
	_, err = file.ReadAt(line, size-int64(len(line)))
	return line[bytes.LastIndexByte(line[:len(line)-1], '\n')+1:], size, err
}

// maxTorn is the longest piece at the end of the file that counts as a torn line, and not as damage.
const maxTorn = 32 << 10

// isTorn reports whether a last line without a line end is what a killed writer
// left. One that has a whole checksum is not: it is either intact or damaged.
func isTorn(last []byte) bool {
	sum := bytes.Index(last, []byte(sumField))
	return len(last) <= maxTorn && (sum < 0 || len(last)-sum < sumLen) && string(trimmed(last)) != lostText
}

// trimmed drops what an editor may have added to a line.
func trimmed(line []byte) Text { return bytes.TrimSpace(bytes.TrimPrefix(line, []byte("\ufeff"))) }

func (f File) syncDir() error {
	parent, _ := filepath.Split(f.Path()) // unlike Dir, it leaves "link/.." to the kernel
	dir, err := os.Open(parent + ".")
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}

// open opens the file for reading, and returns its size.
func (f File) open() (*os.File, int64, error) {
	file, err := os.OpenFile(f.Path(), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, 0, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%s is not a regular file", f.Path())
	}
	if err != nil {
		file.Close()
		return nil, 0, err
	}
	return file, info.Size(), nil
}

// A cursor is how far a file has been read.
type cursor struct {
	offset int64
	line   int    // the number of the line before offset
	last   []byte // the bytes just before offset
}

// isIn reports whether file still has what was read, and has not been trimmed or replaced.
func (c *cursor) isIn(file *os.File) bool {
	last := make([]byte, len(c.last))
	_, err := file.ReadAt(last, c.offset-int64(len(last)))
	return err == nil && bytes.Equal(last, c.last)
}

// scan moves c towards size, and visits each line that is neither blank nor torn,
// until visit returns false. The text is valid only during the call.
func (c *cursor) scan(file *os.File, size int64, visit func(t Text, intact bool) bool) error {
	lines := bufio.NewScanner(io.NewSectionReader(file, c.offset, size-c.offset))
	lines.Buffer(make([]byte, min(bufferSize, size-c.offset+1)), int(size-c.offset+1))
	lines.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		if n := bytes.IndexByte(data, '\n') + 1; n > 0 {
			return n, data[:n], nil
		} else if atEOF && !isTorn(data) {
			return len(data), data, nil
		}
		return 0, nil, nil
	})
	for lines.Scan() {
		line := lines.Bytes()
		if t := trimmed(line); len(t) > 0 && !visit(t, t.intact()) {
			break
		}
		c.offset, c.line = c.offset+int64(len(line)), c.line+1
	}
	c.last = make([]byte, min(c.offset, 2*int64(sumLen)))
	_, err := file.ReadAt(c.last, c.offset-int64(len(c.last)))
	return cmp.Or(lines.Err(), err)
}

// A Reader reads a file's lines into some state, and later only the lines that were added.
type Reader struct {
	// Start is called before the first line, and again if the file has been replaced.
	Start func()
	// Visit is called for each line, with its number.
	Visit  func(n int, t Text)
	cursor cursor
}

// ErrFarBehind reports that there is more to read than was allowed.
var ErrFarBehind = errors.New("the history is too long to read now")

// Read visits the lines that r has not seen, unless they take more than limit
// bytes. It stops at a damaged line. A missing file has no lines.
func (r *Reader) Read(f File, limit int64) error {
	file, size, err := f.open()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("cannot read the history: %w", err)
	}
	if file != nil {
		defer file.Close()
	}
	if r.cursor.offset == 0 || file == nil || !r.cursor.isIn(file) {
		r.cursor = cursor{}
		r.Start()
	}
	if size-r.cursor.offset > limit {
		return ErrFarBehind
	}
	var damage error
	if file != nil {
		err = r.cursor.scan(file, size, func(t Text, intact bool) bool {
			if !intact {
				damage = &DamageError{f.Path(), r.cursor.line + 1}
			} else if !t.isCheckpoint() {
				r.Visit(r.cursor.line+1, t)
			}
			return intact
		})
		if err = cmp.Or(damage, err); err != nil {
			return err
		}
	}
	if f.markedLost() {
		r.Visit(r.cursor.line+1, Text(lostText))
	}
	return nil
}
