// Package refusals holds the log lines that a client can cause at will to a rate
// at which they cannot fill the disk or push other lines out of the journal.
package refusals

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/tokend/tokend/api/internal/transport"
)

// Each kind of line has this budget.
const (
	linesPerSecond = 2
	lineBurst      = 50
)

const leftOutInterval = 10 * time.Second

// A Kind is a class of lines that share a budget, so that a flood of one kind
// hides no line of another. Its fields come from a small, fixed set of words, and
// never from a request.
type Kind struct {
	Level   slog.Level
	Message string
	// Reason names the kind in the count of the lines that were left out.
	Reason string
	// Detail tells apart kinds that have the same reason. It is not logged.
	Detail string
}

// A Log writes the lines that fit their budget, and now and then counts the others.
type Log struct {
	log *slog.Logger

	mu      sync.Mutex
	budgets map[Kind]*rate.Limiter
	leftOut map[string]uint64 // by reason
}

// NewLog writes to log, which must not wait.
func NewLog(log *slog.Logger) *Log {
	return &Log{log: log, budgets: make(map[Kind]*rate.Limiter), leftOut: make(map[string]uint64)}
}

// Write logs a line about a client. It calls attrs only if the line is written,
// so that a flood pays nothing for the lines that are left out.
func (l *Log) Write(kind Kind, from transport.Peer, attrs func() []slog.Attr) {
	if l.spend(kind) {
		l.log.LogAttrs(context.Background(), kind.Level, kind.Message, append(from.Attrs(), attrs()...)...)
	}
}

// spend takes a line from a kind's budget, or counts it as left out.
func (l *Log) spend(kind Kind) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	budget := l.budgets[kind]
	if budget == nil {
		budget = rate.NewLimiter(linesPerSecond, lineBurst)
		l.budgets[kind] = budget
	}
	if budget.Allow() {
		return true
	}
	if len(l.leftOut) == 0 {
		time.AfterFunc(leftOutInterval, l.ReportLeftOut)
	}
	l.leftOut[kind.Reason]++
	return false
}

// Dropped logs a connection that got no answer. cause must not quote the request.
func (l *Log) Dropped(from transport.Peer, cause string) {
	kind := Kind{Level: slog.LevelWarn, Message: "connection dropped", Reason: "dropped"}
	l.Write(kind, from, func() []slog.Attr { return []slog.Attr{slog.String("cause", cause)} })
}

// ReportLeftOut logs how many lines were left out since the last report, in all
// and for each reason. Call it once more when the server stops.
func (l *Log) ReportLeftOut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	var count uint64
	var reasons []slog.Attr
	for _, reason := range slices.Sorted(maps.Keys(l.leftOut)) {
		count += l.leftOut[reason]
		reasons = append(reasons, slog.Uint64(reason, l.leftOut[reason]))
	}
	clear(l.leftOut)
	if count > 0 {
		l.log.Warn("refusals left out of the log", "count", count, slog.GroupAttrs("reasons", reasons...))
	}
}
