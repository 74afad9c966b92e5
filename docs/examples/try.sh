#!/bin/sh
# Usage: try.sh TOKEND
#
# Serves a scratch store with one token, without root, and prints commands to
# try. The store is removed when the daemon stops.
set -eu

# quote prints its argument as one word for a shell.
quote() { printf "'%s'" "$(printf %s "$1" | sed "s/'/'\\\\''/g")"; }

# The paths are absolute, so that the printed commands work from any directory.
tokend=$(realpath "$1")
dir=$(realpath "$(mktemp -d "${TMPDIR:-/tmp}/tokend.XXXXXX")")
export TOKEND_FILE="$dir/token.shadow" TOKEND_SOCKET="$dir/tokend.sock" TOKEND_STATE_DIR="$dir/state"
export TOKEND_JOURNAL_SOCKET= # keeps scratch edits out of the system's journal
trap 'rm -rf "$dir"' EXIT

token=$("$tokend" create demo --scope read)
"$tokend" serve &
daemon=$!
# Ctrl-C reaches the daemon too, so it may be gone already, or die of this second signal.
trap '{ kill "$daemon" && wait "$daemon"; } 2>/dev/null || :; exit 0' INT TERM HUP
until "$tokend" status >/dev/null 2>&1; do
	kill -0 "$daemon"
	sleep 0.1
done

cat <<END

tokend is running; Ctrl-C stops it. In another terminal, this gets 200:

  curl -i --unix-socket $(quote "$TOKEND_SOCKET") -H 'Authorization: Bearer $token' 'http://localhost/v1/auth?scope=read'

Revoke the token, and the same line gets 401:

  $(quote "$tokend") delete demo --file $(quote "$TOKEND_FILE") --socket $(quote "$TOKEND_SOCKET")

END
wait "$daemon"
