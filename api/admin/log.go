package admin

import (
	"context"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/tokend/tokend/api/internal/transport"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// logEdit writes the audit line of an edit that has changed the store. That line
// is never left out: if the log blocks, the reply waits.
func (s *Server) logEdit(c *call, verb string, result manage.Result, err error) {
	if len(result.Changed) == 0 {
		return
	}
	attrs := []slog.Attr{slog.String("verb", verb), idList("ids", result.Changed), slog.String("actor", shadow.Redact(c.actor))}
	if len(result.Disabled) > 0 {
		attrs = append(attrs, idList("disabled", result.Disabled))
	}
	if hosts := unconfirmedHosts(err); hosts != nil {
		attrs = append(attrs, slog.Any("unconfirmed", hosts))
	}
	s.audit.LogAttrs(context.Background(), slog.LevelInfo, "edit", append(attrs, c.peer.Attrs()...)...)
}

func idList(key string, ids []string) slog.Attr {
	redacted := make([]string, len(ids))
	for i, id := range ids {
		redacted[i] = shadow.Redact(id)
	}
	return slog.Any(key, redacted)
}

const (
	refusalLinesPerSecond = 2
	refusalLineBurst      = 50
	leftOutInterval       = 10 * time.Second
)

// A refusalLog has the lines that a client can cause without making an edit. It
// holds them to a rate at which they cannot push edits out of the journal.
type refusalLog struct {
	log     *slog.Logger
	limit   *rate.Limiter
	leftOut atomic.Uint64
}

func newRefusalLog(log *slog.Logger) *refusalLog {
	return &refusalLog{log: log, limit: rate.NewLimiter(refusalLinesPerSecond, refusalLineBurst)}
}

// refused logs an error reply. Its text goes to the caller alone, since it may name the caller's words.
func (l *refusalLog) refused(from transport.Peer, r reply) {
	attrs := []slog.Attr{slog.Int("status", r.status)}
	if r.reason != "" {
		attrs = append(attrs, slog.String("reason", string(r.reason)))
	}
	if r.actor != "" {
		attrs = append(attrs, slog.String("id", shadow.Redact(r.actor)))
	}
	if r.cause != nil {
		l.write(slog.LevelError, from, "request failed", append(attrs, slog.String("error", shadow.Redact(r.cause.Error())))...)
	} else {
		l.write(slog.LevelWarn, from, "refused", attrs...)
	}
}

// dropped logs a connection that got no answer.
func (l *refusalLog) dropped(from transport.Peer, cause string) {
	l.write(slog.LevelWarn, from, "connection dropped", slog.String("cause", cause))
}

// Write takes the lines of net/http's ErrorLog.
func (l *refusalLog) Write(line []byte) (int, error) {
	cause := shadow.Redact(strings.TrimSpace(string(line)))
	if strings.Contains(cause, "TLS handshake") { // the rest may quote the client
		cause = "the TLS handshake failed"
	}
	l.dropped(transport.Peer{}, cause)
	return len(line), nil
}

func (l *refusalLog) write(level slog.Level, from transport.Peer, message string, attrs ...slog.Attr) {
	if l.limit.Allow() {
		l.log.LogAttrs(context.Background(), level, message, append(attrs, from.Attrs()...)...)
	} else if l.leftOut.Add(1) == 1 {
		time.AfterFunc(leftOutInterval, l.reportLeftOut)
	}
}

func (l *refusalLog) reportLeftOut() {
	if count := l.leftOut.Swap(0); count > 0 {
		l.log.Warn("refusals left out of the log", "count", count)
	}
}
