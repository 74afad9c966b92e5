# For "promtool test rules": no alert fires for a healthy daemon, and each one for a failing one.
rule_files:
  - ../docs/examples/alerts.yml

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tokend",instance="healthy"}', values: 1x70}
      - {series: 'tokend_file_healthy{instance="healthy"}', values: 1x70}
      - {series: 'tokend_verdicts_total{reason="accepted",instance="healthy"}', values: 0+60000x70}
      - {series: 'tokend_verdicts_total{reason="busy",instance="healthy"}', values: 5x70}
      - {series: 'tokend_verdicts_total{reason="invalid",instance="healthy"}', values: 0+60x70}
      - {series: 'tokend_usage_healthy{instance="healthy"}', values: 1x70}
      - {series: 'tokend_quota_grant_failures_total{instance="healthy"}', values: 0x60 5x9}
      - {series: 'tokend_tokens_locked{instance="healthy"}', values: 0x70}
      - {series: 'tokend_cache_enabled{instance="healthy"}', values: 1x70}
      - {series: 'tokend_tokens_expiring{instance="healthy"}', values: 0x70}

      - {series: 'up{job="tokend",instance="failing"}', values: 0x70}
      - {series: 'tokend_file_healthy{instance="failing"}', values: 0x70}
      - {series: 'tokend_verdicts_total{reason="busy",instance="failing"}', values: 0+60x70}
      - {series: 'tokend_verdicts_total{reason="invalid",instance="failing"}', values: 0+6000x70}
      - {series: 'tokend_usage_healthy{instance="failing"}', values: 0x70}
      - {series: 'tokend_quota_grant_failures_total{instance="cut off"}', values: 0+60x70}
      - {series: 'tokend_tokens_locked{instance="failing"}', values: 1x70}
      - {series: 'tokend_cache_enabled{instance="failing"}', values: 0x70}
      - {series: 'tokend_tokens_expiring{instance="failing"}', values: 1x70}
    promql_expr_test:
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 65m
        exp_samples:
          - {labels: '{instance="failing"}', value: 8}
          - {labels: '{instance="cut off"}', value: 1}

  - name: a host lags if its sync is down, is stuck, or has never succeeded
    interval: 15s
    input_series:
      - {series: 'up{job="tokend-sync",instance="healthy"}', values: 1x40}
      - {series: 'tokend_sync_last_success_timestamp_seconds{instance="healthy"}', values: 0+15x40}
      - {series: 'tokend_sync_last_success_timestamp_seconds{instance="briefly late"}', values: 0+15x34 510x5}
      - {series: 'tokend_sync_last_success_timestamp_seconds{instance="stuck"}', values: 0+15x20 300x19}
      - {series: 'tokend_sync_last_success_timestamp_seconds{instance="never"}', values: 0x40}
      - {series: 'up{job="tokend-sync",instance="down"}', values: 0x40}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="TokendHostLags",alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="stuck"}', value: 1}
          - {labels: '{instance="never"}', value: 1}
          - {labels: '{instance="down"}', value: 1}
