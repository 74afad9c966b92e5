package api

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/tokend/tokend/api/internal/transport"
	"github.com/tokend/tokend/verifycache"
)

// expiringWithin is how near its expiry a token counts as about to expire.
const expiringWithin = 14 * 24 * time.Hour

// metrics are what /metrics serves. No label holds a token's id.
type metrics struct {
	verdicts    *prometheus.CounterVec
	accepted    prometheus.Counter // looked up once, for the hit path
	hashSeconds *prometheus.HistogramVec
	handler     http.Handler
}

func newMetrics(s *Server) *metrics {
	m := &metrics{
		verdicts: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "tokend_verdicts_total", Help: "Verdicts given, by reason.",
		}, []string{"reason"}),
		hashSeconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "tokend_hash_duration_seconds",
			Help:    "Time taken by stored-hash checks, without their wait in the queue.",
			Buckets: []float64{0.0001, 0.001, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5},
		}, []string{"scheme"}),
	}
	m.accepted = m.verdicts.WithLabelValues(string(verifycache.Accepted))
	for _, reason := range []verifycache.Reason{
		verifycache.Invalid, verifycache.Expired, verifycache.Disabled,
		verifycache.WrongAddress, verifycache.LacksScope, verifycache.RateLimited,
		verifycache.QuotaSpent, verifycache.Busy, verifycache.Unavailable,
	} {
		m.verdicts.WithLabelValues(string(reason)) // so that rate() sees the first of each
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(m.verdicts, m.hashSeconds, stateCollector{s},
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	m.handler = promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4})
	return m
}

func (s *Server) serveMetrics(c call) {
	transport.ServeHTTP(c.ctx, s.metrics.handler, c.Request, c.reply)
}

func (m *metrics) count(reason verifycache.Reason) {
	if reason == verifycache.Accepted {
		m.accepted.Inc()
	} else {
		m.verdicts.WithLabelValues(string(reason)).Inc()
	}
}

// stateCollector reads the store's and the verifier's own figures at each scrape.
type stateCollector struct{ server *Server }

// Describe sends nothing, which registers the collector as unchecked.
func (stateCollector) Describe(chan<- *prometheus.Desc) {}

func (c stateCollector) Collect(out chan<- prometheus.Metric) {
	send := func(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("tokend_"+name, help, nil, labels), kind, value)
	}
	counter := func(name, help string, value uint64) { send(prometheus.CounterValue, name, help, float64(value), nil) }
	gauge := func(name, help string, value int) { send(prometheus.GaugeValue, name, help, float64(value), nil) }
	one := map[bool]int{true: 1}

	file, stats := c.server.fileStatus(), c.server.verifier.Stats()
	locked, expiring := file.LastGood.Census(time.Now(), expiringWithin)
	send(prometheus.GaugeValue, "build_info", "Always 1; the label gives the version.",
		1, prometheus.Labels{"version": c.server.config.Version})
	gauge("file_healthy", "1 while the token file is good, 0 while every request is refused as unavailable.",
		one[file.Err == nil])
	gauge("file_loaded_timestamp_seconds", "When the last good file was loaded; 0 if none was.",
		int(max(file.LoadedAt.Unix(), 0)))
	counter("reloads_total", "Times that a changed file was loaded.", file.Reloads)
	gauge("tokens", "Entries in the last good file.", file.LastGood.Len())
	gauge("tokens_locked", "Entries that accept nothing because of a fault.", locked)
	gauge("tokens_expiring", "Enabled tokens that expire within 14 days.", expiring)
	if mirror, ok := file.LastGood.Mirror(); ok {
		send(prometheus.GaugeValue, "mirror_sequence",
			"The sequence number of the fleet's tokens that the file mirrors.", float64(mirror.Sequence), nil)
		if mirror.Lease > 0 {
			send(prometheus.GaugeValue, "lease_remaining_seconds",
				"Time left on the mirror's lease; at 0 every request is refused as unavailable.",
				file.LeaseLeft.Seconds(), nil)
		}
	}

	counter("quota_grants_total", "Parts of a quota that the ledger has granted to this daemon.", stats.Grants)
	counter("quota_grant_failures_total", "Asks for a grant that the ledger could not answer.", stats.FailedGrants)
	if usage := c.server.usage; usage != nil {
		gauge("usage_healthy", "0 while usage.db cannot be written.", one[usage.Err() == nil])
		counter("usage_write_failures_total", "Writes to usage.db that failed.", usage.FailedWrites())
	}

	gauge("cache_enabled", "1 while the cache is on.", one[stats.CacheEnabled])
	gauge("cache_entries", "Correct secrets in the cache.", stats.Entries)
	counter("cache_hits_total", "Secrets that the cache knew, as correct or as wrong.", stats.Hits)
	counter("cache_misses_total", "Secrets that the cache did not know.", stats.Misses)
	counter("cache_contended_total", "Inserts that found the cache's lock held.", stats.Contended)
	counter("cache_evictions_total", "Entries dropped to make room.", stats.Evictions)
	counter("log_lines_dropped_total", "Log lines lost because the log was blocked.", c.server.logBuffer.Dropped())
	counter("hashes_total", "Stored-hash checks, dummies included.", stats.Hashes)
	for lane, depth := range map[string]int{"generated": stats.QueuedTokens, "other": stats.QueuedOthers} {
		send(prometheus.GaugeValue, "hash_queue_depth", "Hashes waiting or running, by kind of secret.",
			float64(depth), prometheus.Labels{"lane": lane})
	}
}
