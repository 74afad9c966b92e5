package api

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

const (
	refusalLinesPerSecond = 2
	refusalLineBurst      = 50
	leftOutInterval       = 10 * time.Second
)

// A refusalLog limits every line that a client can cause to a rate at which no
// client can fill the disk or push other lines out of the journal.
type refusalLog struct {
	log     *slog.Logger
	limit   *rate.Limiter
	leftOut atomic.Uint64
}

func newRefusalLog(log *slog.Logger) *refusalLog {
	return &refusalLog{log: log, limit: rate.NewLimiter(refusalLinesPerSecond, refusalLineBurst)}
}

// refused logs a verdict other than acceptance. cause may be empty.
func (l *refusalLog) refused(from peer, verdict verifycache.Verdict, cause string) {
	if !l.allow() {
		return
	}
	attrs := []slog.Attr{slog.String("reason", string(verdict.Reason))}
	if verdict.Subject != "" {
		attrs = append(attrs, slog.String("id", shadow.Redact(verdict.Subject)))
	}
	if verdict.WrongID {
		cause = causeWrongID
	}
	if cause != "" && verdict.Reason == verifycache.Invalid {
		attrs = append(attrs, slog.String("cause", cause))
	}
	l.warn(from, "refused", attrs)
}

// rejected logs a faulty request. The cause goes to the caller alone, since it may name the caller's words.
func (l *refusalLog) rejected(from peer, status int) {
	l.write(from, "bad request", slog.Int("status", status))
}

// denied logs a control command from a user who may not give one.
func (l *refusalLog) denied(from peer, command string) {
	l.write(from, "cache command denied", slog.String("command", command))
}

// dropped logs a connection that got no answer. cause must not quote the request.
func (l *refusalLog) dropped(from peer, cause string) {
	l.write(from, "connection dropped", slog.String("cause", cause))
}

func (l *refusalLog) write(from peer, message string, attrs ...slog.Attr) {
	if l.allow() {
		l.warn(from, message, attrs)
	}
}

// allow reports whether a line may be written now, and counts it if not.
func (l *refusalLog) allow() bool {
	allowed := l.limit.Allow()
	if !allowed {
		l.leftOut.Add(1)
	}
	return allowed
}

func (l *refusalLog) warn(from peer, message string, attrs []slog.Attr) {
	l.log.LogAttrs(context.Background(), slog.LevelWarn, message, append(from.attrs(), attrs...)...)
}

// start reports now and then, and once more at stop, how many lines were left out.
func (l *refusalLog) start() (stop func()) {
	report := func() {
		if count := l.leftOut.Swap(0); count > 0 {
			l.log.Warn("refusals left out of the log", "count", count)
		}
	}
	stopping := make(chan struct{})
	go func() {
		for tick := time.Tick(leftOutInterval); ; {
			select {
			case <-tick:
				report()
			case <-stopping:
				return
			}
		}
	}()
	return func() {
		stopping <- struct{}{}
		report()
	}
}
