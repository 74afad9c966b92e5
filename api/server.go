// Package api is tokend's daemon: it answers for one store over HTTP and the
// saslauthd protocol. docs/http-api.md describes the routes.
//
// It makes no verdict of its own. It reads a request, asks
// [verifycache.Verifier], and counts, logs and sends the answer. It never logs
// or echoes what a request holds, since any part of one may be a secret.
package api

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"time"

	"github.com/valyala/fasthttp"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/tokend/tokend/api/internal/lastuse"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

// The limits of every listener.
const (
	maxConnections = 4096
	maxHeaderBytes = 64 << 10
	maxHeaderLines = 1024
	maxBodyBytes   = 64 << 10
	ioTimeout      = 10 * time.Second // to send a request, and to take its reply
	idleTimeout    = 75 * time.Second // longer than nginx's 60, so that the proxy hangs up first
	drainTimeout   = 20 * time.Second
)

// So many "busy" answers go out at once; each further one waits for busyPause.
const (
	promptBusyPerSecond = 1000
	promptBusyBurst     = 5000
	busyPause           = 100 * time.Millisecond
)

// A Server is a daemon with its sockets open.
type Server struct {
	config   Config
	log      *slog.Logger
	store    *shadow.Store
	verifier *verifycache.Verifier
	metrics  *metrics
	refusals *refusalLog
	lastUse  *lastuse.Tracker // nil without a state folder

	promptBusy *rate.Limiter

	certificate *certificate // nil without TLS
	endpoints   []endpoint
}

// Listen opens the sockets of config. Connections wait until [Server.Serve].
func Listen(store *shadow.Store, config Config) (*Server, error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	s := newServer(store, config)
	if config.TLSCert != "" {
		s.certificate = &certificate{certFile: config.TLSCert, keyFile: config.TLSKey}
		if err := s.certificate.load(); err != nil {
			return nil, err
		}
	}
	if err := s.openEndpoints(); err != nil {
		for _, e := range s.endpoints {
			e.listener.Close()
		}
		return nil, err
	}
	return s, nil
}

func newServer(store *shadow.Store, config Config) *Server {
	s := &Server{config: config, log: config.Logger, store: store}
	if s.log == nil {
		s.log = slog.New(slog.DiscardHandler)
	}
	s.promptBusy = rate.NewLimiter(promptBusyPerSecond, promptBusyBurst)
	s.refusals = newRefusalLog(s.log)
	s.metrics = newMetrics(s)
	options := config.Verifier
	options.OnHash = func(scheme string, took time.Duration) {
		s.metrics.hashSeconds.WithLabelValues(scheme).Observe(took.Seconds())
		if config.Verifier.OnHash != nil {
			config.Verifier.OnHash(scheme, took)
		}
	}
	s.verifier = verifycache.New(store, options)
	return s
}

// Serve answers requests until ctx is done or a listener fails. It then closes
// the sockets and returns once the requests under way have been answered.
func (s *Server) Serve(ctx context.Context) error {
	if s.config.StateDir != "" {
		var stop func()
		s.lastUse, stop = lastuse.Start(s.config.StateDir, s.store, s.log)
		defer stop()
	}
	defer s.refusals.start()()

	group, ctx := errgroup.WithContext(ctx)
	for _, e := range s.endpoints {
		s.log.Info("listening", "address", e.listener.Addr().String(), "serves", e.role.String())
		group.Go(func() error {
			if e.role == saslauthdRole {
				return s.serveSaslauthd(ctx, e.listener)
			}
			return s.serveHTTP(ctx, s.newHTTPServer(e.role), e.listener)
		})
	}
	return group.Wait()
}

func (s *Server) serveHTTP(ctx context.Context, server *fasthttp.Server, listener net.Listener) error {
	// Closing the listener ends Serve even if it has not begun; Shutdown would not.
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	err := server.Serve(listener)
	drain, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	if errors.Is(server.ShutdownWithContext(drain), context.DeadlineExceeded) {
		s.log.Warn("gave up waiting for open connections", "address", listener.Addr().String())
	}
	return err
}

// Reload reads the file and the TLS certificate again, and flushes the cache.
// It is safe to call while the server serves.
func (s *Server) Reload() {
	s.store.Reload()
	s.verifier.FlushCache()
	if s.certificate != nil {
		if err := s.certificate.load(); err != nil {
			s.log.Error("keeping the old certificate", "error", err.Error())
		}
	}
	s.log.Info("reloaded, and flushed the cache")
}

// judge is the way of every request to its verdict, whatever its protocol.
func (s *Server) judge(from peer, id string, secret []byte, scopes []string) verifycache.Verdict {
	// Verify bounds its own waiting. fasthttp's context would not tell that a
	// client has left, and would abort at shutdown the requests that should drain.
	verdict := s.verifier.Verify(context.Background(), id, secret, scopes...)
	s.metrics.count(verdict.Reason)
	if !verdict.Accepted() {
		s.refusals.refused(from, verdict)
		s.pace(verdict.Reason)
	} else if s.lastUse != nil {
		s.lastUse.Touch(verdict.Entry.ID(), verdict.Key)
	}
	return verdict
}

// pace slows a flood of callers who retry at once when they are told "busy".
// That answer costs them nothing, so they would take the cores from cache hits.
// It waits before the reply, not after: a proxy would send another client's
// request down a connection that looks free.
func (s *Server) pace(reason verifycache.Reason) {
	if reason == verifycache.Busy && !s.promptBusy.Allow() {
		time.Sleep(busyPause)
	}
}
