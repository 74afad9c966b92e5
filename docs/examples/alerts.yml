# Prometheus alert rules for tokend. They take its scrape job to be named "tokend".
groups:
  - name: tokend
    rules:
      - alert: TokendDown
        expr: up{job="tokend"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: tokend on {{ $labels.instance }} does not answer
          description: See "systemctl status tokend".

      - alert: TokendBadFile
        expr: tokend_file_healthy == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: tokend on {{ $labels.instance }} refuses every request
          description: Its store is bad, and "tokend status" says why.

      - alert: TokendUsageNotSaved
        expr: tokend_usage_healthy == 0 or increase(tokend_quota_grant_failures_total[2m]) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: tokend on {{ $labels.instance }} cannot record usage or quotas
          description: Tokens with a quota are unavailable. Its log says why.

      - alert: TokendBusy
        expr: rate(tokend_verdicts_total{reason="busy"}[5m]) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: tokend on {{ $labels.instance }} leaves secrets unchecked
          description: The hash queue is full or a guess budget is spent. The log names the callers.

      - alert: TokendManyWrongSecrets
        expr: rate(tokend_verdicts_total{reason="invalid"}[5m]) > 10
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: tokend on {{ $labels.instance }} refuses over 10 requests a second as invalid
          description: Someone is guessing, or a client still sends a revoked token. The log names the callers.

      - alert: TokendLockedEntries
        expr: tokend_tokens_locked > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: tokend on {{ $labels.instance }} has entries that accept nothing
          description: Run "tokend check".

      - alert: TokendCacheDisabled
        expr: tokend_cache_enabled == 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: tokend on {{ $labels.instance }} hashes on every request
          description: Run "tokend cache enable".

      - alert: TokendTokensExpiring
        expr: tokend_tokens_expiring > 0
        for: 1h
        labels:
          severity: info
        annotations:
          summary: Tokens on {{ $labels.instance }} expire within 14 days
          description: Run "tokend list --expiring 14d".

      # For a fleet, where the job that scrapes "tokend sync" is named "tokend-sync".
      - alert: TokendHostLags
        expr: up{job="tokend-sync"} == 0 or time() - tokend_sync_last_success_timestamp_seconds > 30
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Revocations do not reach {{ $labels.instance }}
          description: Without a lease it may accept revoked tokens; with one it refuses every request. See "journalctl -u tokend-sync".
