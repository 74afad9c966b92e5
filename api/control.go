package api

import (
	"context"
	"os"
	"time"

	"github.com/valyala/fasthttp"

	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

func (s *Server) healthz(ctx *fasthttp.RequestCtx) { writeText(ctx, fasthttp.StatusOK, "ok") }

// readyz does not say what is wrong, since it is served over the network too.
func (s *Server) readyz(ctx *fasthttp.RequestCtx) {
	if _, err := s.store.Snapshot(context.Background()); err != nil {
		writeText(ctx, fasthttp.StatusServiceUnavailable, string(verifycache.Unavailable))
		return
	}
	writeText(ctx, fasthttp.StatusOK, "ok")
}

func writeText(ctx *fasthttp.RequestCtx, status int, text string) {
	ctx.SetStatusCode(status)
	ctx.SetContentType("text/plain; charset=utf-8")
	ctx.SetBodyString(text + "\n")
}

// fileStatus is the state of the file as a request would find it now.
func (s *Server) fileStatus() shadow.Status {
	_, _ = s.store.Snapshot(context.Background()) // its error is in the status
	return s.store.Status()
}

func (s *Server) status(ctx *fasthttp.RequestCtx) {
	file, stats := s.fileStatus(), s.verifier.Stats()
	status := wire.Status{
		Version: s.config.Version, File: file.Path, LoadedAt: file.LoadedAt.UTC(), Reloads: file.Reloads,
		Tokens: file.LastGood.Len(), Locked: takeCensus(file.LastGood, time.Now()).locked,
		Hashes: stats.Hashes, Cache: cacheStatus(stats),
	}
	if !file.LoadedAt.IsZero() {
		status.Digest = file.LastGood.Digest()
	}
	if file.Err != nil {
		status.Error = file.Err.Error()
	}
	writeJSON(ctx, fasthttp.StatusOK, status)
}

func cacheStatus(stats verifycache.Stats) wire.CacheStatus {
	return wire.CacheStatus{
		Enabled: stats.CacheEnabled, Entries: stats.Entries, Hits: stats.Hits,
		Misses: stats.Misses, Contended: stats.Contended, Evictions: stats.Evictions,
	}
}

func (s *Server) flushCache(ctx *fasthttp.RequestCtx) {
	s.cacheCommand(ctx, "flush", s.verifier.FlushCache)
}

func (s *Server) enableCache(ctx *fasthttp.RequestCtx) {
	s.cacheCommand(ctx, "enable", s.verifier.EnableCache)
}

func (s *Server) disableCache(ctx *fasthttp.RequestCtx) {
	s.cacheCommand(ctx, "disable", s.verifier.DisableCache)
}

// cacheCommand is not for every client, since an empty cache slows them all down.
func (s *Server) cacheCommand(ctx *fasthttp.RequestCtx, name string, run func()) {
	from := s.peerOf(ctx)
	caller, err := credentialsOf(from.socket)
	if err != nil || caller.Uid != 0 && int(caller.Uid) != os.Geteuid() {
		s.refusals.denied(from, name)
		writeJSON(ctx, fasthttp.StatusForbidden, wire.Problem{Error: "only root and the daemon's own user may control the cache"})
		return
	}
	run()
	s.log.Info("cache command", "command", name, "uid", caller.Uid, "pid", caller.Pid)
	writeJSON(ctx, fasthttp.StatusOK, cacheStatus(s.verifier.Stats()))
}
