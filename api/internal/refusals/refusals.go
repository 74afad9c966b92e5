// Package refusals holds the log lines that a client can cause at will to a rate
// at which they cannot fill the disk or push other lines out of the journal.
package refusals

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/tokend/tokend/api/internal/transport"
)

const (
	linesPerSecond  = 2
	lineBurst       = 50
	leftOutInterval = 10 * time.Second
)

// A Log writes the lines that fit its rate, and now and then the number of the others.
type Log struct {
	log     *slog.Logger
	limit   *rate.Limiter
	leftOut atomic.Uint64
}

// NewLog writes to log, which must not wait.
func NewLog(log *slog.Logger) *Log {
	return &Log{log: log, limit: rate.NewLimiter(linesPerSecond, lineBurst)}
}

// Write logs a line about a client. It calls attrs only if the line is written,
// so that a flood pays nothing for the lines that are left out.
func (l *Log) Write(level slog.Level, from transport.Peer, message string, attrs func() []slog.Attr) {
	if l.limit.Allow() {
		l.log.LogAttrs(context.Background(), level, message, append(from.Attrs(), attrs()...)...)
	} else if l.leftOut.Add(1) == 1 {
		time.AfterFunc(leftOutInterval, l.ReportLeftOut)
	}
}

// Dropped logs a connection that got no answer. cause must not quote the request.
func (l *Log) Dropped(from transport.Peer, cause string) {
	l.Write(slog.LevelWarn, from, "connection dropped", func() []slog.Attr { return []slog.Attr{slog.String("cause", cause)} })
}

// ReportLeftOut logs how many lines were left out since the last report, if any.
// Call it once more when the server stops.
func (l *Log) ReportLeftOut() {
	if count := l.leftOut.Swap(0); count > 0 {
		l.log.Warn("refusals left out of the log", "count", count)
	}
}
