package api

import (
	"log/slog"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

// logRefused logs a verdict other than acceptance. cause may be empty.
func (s *Server) logRefused(from peer, verdict verifycache.Verdict, cause string) {
	s.refusals.Write(slog.LevelWarn, from.Peer, "refused", func() []slog.Attr {
		attrs := from.withClient(slog.String("reason", string(verdict.Reason)))
		if verdict.Subject != "" {
			attrs = append(attrs, slog.String("id", shadow.Redact(verdict.Subject)))
		}
		if verdict.WrongID {
			cause = causeWrongID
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
	s.refusals.Write(slog.LevelWarn, from.Peer, "bad request", func() []slog.Attr {
		return from.withClient(slog.Int("status", status))
	})
}

// logDenied logs a control command from a user who may not give one.
func (s *Server) logDenied(from peer, command string) {
	s.refusals.Write(slog.LevelWarn, from.Peer, "cache command denied", func() []slog.Attr {
		return from.withClient(slog.String("command", command))
	})
}
