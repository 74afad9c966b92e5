// Package logbuffer keeps a slow or blocked log from delaying whoever writes to it.
package logbuffer

import (
	"context"
	"log/slog"
	"sync"
	"time"
	"unsafe"
)

const (
	// maxBytes has room for the audit lines of an import of a million tokens,
	// which are made much faster than any reader takes them.
	maxBytes = 48 << 20
	// flushTimeout bounds how long a blocked log can delay an exit.
	flushTimeout = 3 * time.Second
)

// A Handler is a [slog.Handler] that never makes its caller wait. It passes
// records on, in order, from a goroutine. While 48 MiB of them are waiting it
// drops new ones, and it logs how many once the others are written.
type Handler struct {
	next  slog.Handler
	queue *queue // shared with the handlers derived from this one
}

type queue struct {
	root slog.Handler

	mu         sync.Mutex
	lines      []line
	bytes      int           // of lines, and of those being written
	written    chan struct{} // closed when the writer has caught up; nil while there is none
	unreported uint64
	dropped    uint64
}

type line struct {
	handler slog.Handler
	record  slog.Record
	bytes   int
}

// New returns a buffer in front of next.
func New(next slog.Handler) *Handler {
	return &Handler{next: next, queue: &queue{root: next}}
}

// Enabled asks the next handler.
func (b *Handler) Enabled(ctx context.Context, level slog.Level) bool {
	return b.next.Enabled(ctx, level)
}

// WithAttrs returns a handler that shares the buffer.
func (b *Handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return &Handler{b.next.WithAttrs(attrs), b.queue}
}

// WithGroup returns a handler that shares the buffer.
func (b *Handler) WithGroup(name string) slog.Handler {
	return &Handler{b.next.WithGroup(name), b.queue}
}

// Handle queues a record, or counts it as dropped. Its values must not change afterwards.
func (b *Handler) Handle(_ context.Context, record slog.Record) error {
	l := line{b.next, record.Clone(), int(unsafe.Sizeof(line{})) + len(record.Message)}
	for attr := range record.Attrs {
		l.bytes += len(attr.Value.String())
	}
	q := b.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.bytes+l.bytes > maxBytes {
		q.unreported++
		q.dropped++
	} else {
		q.lines = append(q.lines, l)
		q.bytes += l.bytes
	}
	if q.written == nil {
		q.written = make(chan struct{})
		go q.write()
	}
	return nil
}

// Flush waits until the queued records are written, but for three seconds at most.
func (b *Handler) Flush() {
	b.queue.mu.Lock()
	written := b.queue.written
	b.queue.mu.Unlock()
	if written != nil {
		select {
		case <-written:
		case <-time.After(flushTimeout):
		}
	}
}

// Dropped returns how many records have been dropped.
func (b *Handler) Dropped() uint64 {
	b.queue.mu.Lock()
	defer b.queue.mu.Unlock()
	return b.queue.dropped
}

// write ignores the handlers' errors, as a slog.Logger does.
func (q *queue) write() {
	for freed := 0; ; {
		q.mu.Lock()
		lines, dropped := q.lines, q.unreported
		q.lines, q.unreported, q.bytes = nil, 0, q.bytes-freed
		if len(lines) == 0 && dropped == 0 {
			close(q.written)
			q.written = nil
			q.mu.Unlock()
			return
		}
		q.mu.Unlock()

		freed = 0
		for _, line := range lines {
			_ = line.handler.Handle(context.Background(), line.record)
			freed += line.bytes
		}
		if dropped > 0 {
			slog.New(q.root).Warn("log lines dropped because the log was blocked", "count", dropped)
		}
	}
}
