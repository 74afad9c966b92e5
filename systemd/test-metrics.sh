#!/bin/bash
# Usage: test-metrics.sh TOKEND
#
# Checks a scratch daemon's metrics against promtool, the alert rules and the
# table in docs/operating.md. It runs at the top of the checkout.
set -euo pipefail

tokend=$1
rules=docs/examples/alerts.yml
dir=$(mktemp -d)
unset "${!TOKEND_@}"
export TOKEND_FILE=$dir/token.shadow TOKEND_SOCKET=$dir/tokend.sock TOKEND_STATE_DIR=$dir/state

fail() {
	echo "FAIL: $*" >&2
	exit 1
}

get() {
	curl -q -sS -m 60 --noproxy '*' --unix-socket "$TOKEND_SOCKET" "${@:2}" "http://localhost$1"
}

"$tokend" serve 2>"$dir/log" &
daemon=$!
trap 'kill "$daemon" && wait "$daemon"; rm -rf "$dir"' EXIT
token=$("$tokend" create ci --scope deploy --expires 1d)
until "$tokend" status >/dev/null 2>&1; do
	((SECONDS < 60)) || fail "the daemon did not start: $(<"$dir/log")"
	sleep 0.1
done

for scope in deploy deploy admin; do
	get "/v1/auth?scope=$scope" -H "X-Api-Key: $token"
done
get /v1/auth -H 'X-Api-Key: ci:wrong'
get /metrics --fail >"$dir/metrics"

promtool check metrics <"$dir/metrics"
promtool check rules "$rules"
promtool test rules systemd/alerts-test.yml

for sample in 'verdicts_total{reason="accepted"} 2' 'verdicts_total{reason="scope"} 1' 'verdicts_total{reason="invalid"} 1' \
	'hash_duration_seconds_count{scheme="argon2id"} 1' 'cache_hits_total 2' 'tokens_expiring 1' 'file_healthy 1'; do
	grep -qxF "tokend_$sample" "$dir/metrics" || fail "no sample tokend_$sample"
done

# A rule about a series that does not exist is valid, and never fires.
# The fleet's tests check the metrics of sync.
selectors=$(grep -oE 'tokend_[a-z_]+(\{[^}]*\})?' "$rules" | grep -v ^tokend_sync_)
while read -r selector; do
	cut -d ' ' -f 1 "$dir/metrics" | grep -xF "$selector" >/dev/null || fail "$rules names $selector, which is not served"
done <<<"$selectors"

# shellcheck disable=SC2016 # The backquotes are Markdown.
diff <(sed -n 's/^# TYPE \(tokend_[a-z_]*\) .*/\1/p' "$dir/metrics" | sort) \
	<(grep '^| `tokend_' docs/operating.md | grep -oE 'tokend_[a-z_]+' | sort) ||
	fail "the metrics (<) differ from the table in docs/operating.md (>)"
echo "ok: the metrics, the alert rules and the table agree"
