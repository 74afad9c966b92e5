package api

import (
	"log/slog"

	"github.com/tokend/tokend/api/internal/refusals"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

// logRefused logs a verdict other than acceptance. cause may be empty.
func (s *Server) logRefused(from peer, verdict verifycache.Verdict, cause string) {
	kind := refusals.Kind{Level: slog.LevelWarn, Message: "refused", Reason: string(verdict.Reason), Detail: cause}
	s.refusals.Write(kind, from.Peer, func() []slog.Attr {
		attrs := from.withClient(slog.String("reason", string(verdict.Reason)))
		if verdict.Subject != "" {
			attrs = append(attrs, slog.String("id", shadow.Redact(verdict.Subject)))
		}
		if verdict.Cause != "" {
			cause = verdict.Cause
		}
		if cause != "" && verdict.Reason == verifycache.Invalid {
			attrs = append(attrs, slog.String("cause", cause))
		}
		return attrs
	})
}

// logRejected logs a faulty request. The cause goes to the caller alone, since it may
// quote the request.
func (s *Server) logRejected(from peer, status int) {
	kind := refusals.Kind{Level: slog.LevelWarn, Message: "bad request", Reason: "bad_request"}
	s.refusals.Write(kind, from.Peer, func() []slog.Attr {
		return from.withClient(slog.Int("status", status))
	})
}

// logDenied logs a control command from a user who may not give one.
func (s *Server) logDenied(from peer, command string) {
	kind := refusals.Kind{Level: slog.LevelWarn, Message: "cache command denied", Reason: "denied"}
	s.refusals.Write(kind, from.Peer, func() []slog.Attr {
		return from.withClient(slog.String("command", command))
	})
}
