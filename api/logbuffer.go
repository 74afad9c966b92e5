package api

import (
	"context"
	"log/slog"
	"sync"
	"time"
	"unsafe"
)

const (
	// logBufferBytes has room for the audit lines of an import of 100,000 tokens,
	// which are made much faster than any reader takes them.
	logBufferBytes = 48 << 20
	// logFlushTimeout bounds how long a blocked log can delay an exit.
	logFlushTimeout = 3 * time.Second
)

// A LogBuffer is a [slog.Handler] that never makes its caller wait. It passes
// records on, in order, from a goroutine. While 48 MiB of them are waiting it
// drops new ones, and it logs how many once the others are written.
//
// A [Server] puts one in front of [Config.Logger], unless that has one already.
// Make your own to give the same logger to shadow.Open, since requests wait
// while the store logs a change.
type LogBuffer struct {
	next  slog.Handler
	queue *logQueue // shared with the handlers derived from this one
}

type logQueue struct {
	root slog.Handler

	mu         sync.Mutex
	lines      []logLine
	bytes      int           // of lines, and of those being written
	written    chan struct{} // closed when the writer has caught up; nil while there is none
	unreported uint64
	dropped    uint64
}

type logLine struct {
	handler slog.Handler
	record  slog.Record
	bytes   int
}

// NewLogBuffer returns a buffer in front of next.
func NewLogBuffer(next slog.Handler) *LogBuffer {
	return &LogBuffer{next: next, queue: &logQueue{root: next}}
}

// Enabled asks the next handler.
func (b *LogBuffer) Enabled(ctx context.Context, level slog.Level) bool {
	return b.next.Enabled(ctx, level)
}

// WithAttrs returns a handler that shares the buffer.
func (b *LogBuffer) WithAttrs(attrs []slog.Attr) slog.Handler {
	return &LogBuffer{b.next.WithAttrs(attrs), b.queue}
}

// WithGroup returns a handler that shares the buffer.
func (b *LogBuffer) WithGroup(name string) slog.Handler {
	return &LogBuffer{b.next.WithGroup(name), b.queue}
}

// Handle queues a record, or counts it as dropped. Its values must not change afterwards.
func (b *LogBuffer) Handle(_ context.Context, record slog.Record) error {
	line := logLine{b.next, record.Clone(), int(unsafe.Sizeof(logLine{})) + len(record.Message)}
	for attr := range record.Attrs {
		line.bytes += len(attr.Value.String())
	}
	q := b.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.bytes+line.bytes > logBufferBytes {
		q.unreported++
		q.dropped++
	} else {
		q.lines = append(q.lines, line)
		q.bytes += line.bytes
	}
	if q.written == nil {
		q.written = make(chan struct{})
		go q.write()
	}
	return nil
}

// Flush waits until the queued records are written, but for three seconds at most.
func (b *LogBuffer) Flush() {
	b.queue.mu.Lock()
	written := b.queue.written
	b.queue.mu.Unlock()
	if written != nil {
		select {
		case <-written:
		case <-time.After(logFlushTimeout):
		}
	}
}

func (b *LogBuffer) droppedLines() uint64 {
	b.queue.mu.Lock()
	defer b.queue.mu.Unlock()
	return b.queue.dropped
}

// write ignores the handlers' errors, as a slog.Logger does.
func (q *logQueue) write() {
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
