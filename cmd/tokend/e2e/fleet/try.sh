#!/bin/sh
# Usage: try.sh TOKEND ETCD
#
# Runs one etcd and three hosts on loopback, without root, and prints commands to
# try. All of it is removed when it stops.
set -eu

tokend=$1 etcd=$2
# A loopback address of its own keeps it clear of any other etcd.
url=http://127.$((1 + $$ / 250 % 250)).$(($$ % 250)).1:23790
export TOKEND_JOURNAL_SOCKET=
dir=$(mktemp -d "${TMPDIR:-/tmp}/tokend.XXXXXX")
started=
trap 'kill -CONT $started 2>/dev/null || :; kill $started 2>/dev/null || :; wait; rm -rf "$dir"' EXIT
trap exit INT TERM HUP

(cd "$dir" && exec "$etcd" --log-level error --listen-peer-urls unix://peer:0 --listen-client-urls "$url" --advertise-client-urls "$url") &
started=$!

for host in a b c; do
	mkdir "$dir/$host"
	export TOKEND_FILE="$dir/$host/token.shadow" TOKEND_SOCKET="$dir/$host/tokend.sock" TOKEND_STATE_DIR="$dir/$host/state"
	if [ $host = a ]; then
		token=$("$tokend" create demo)
		metered=$("$tokend" create metered --quota 10/d)
		"$tokend" fleet init --etcd "$url" --host $host --lease 5s >/dev/null
	else
		"$tokend" fleet join --etcd "$url" --host $host >/dev/null
	fi
	"$tokend" sync 2>"$dir/$host/sync.log" &
	sync=$!
	"$tokend" serve 2>"$dir/$host/serve.log" &
	started="$started $sync $!"
	until "$tokend" status >/dev/null 2>&1; do
		kill -0 $!
		sleep 0.1
	done
done

cat <<END

Hosts a, b and c are running with a 5 s lease; Ctrl-C stops them. Their logs are in $dir.
In another terminal, each answers 200:

  export TOKEND_FILE='$dir/a/token.shadow' TOKEND_SOCKET='$dir/a/tokend.sock' TOKEND_STATE_DIR='$dir/a/state'
  ask() { for host in a b c; do curl -s -o /dev/null -w "\$host %{http_code}\\n" --unix-socket '$dir'/\$host/tokend.sock -H "Authorization: Bearer \${1:-$token}" http://localhost/v1/auth; done; }
  ask

Spend one quota of 10 through all three. Two of these 12 requests get 429, and a few seconds later the count is there:

  for n in 1 2 3 4; do ask $metered; done; sleep 7; '$tokend' usage

Freeze c's sync, and revoke the token on a. That waits for c's lease to end, so a and b answer 401 and c 503:

  kill -STOP $sync; '$tokend' delete demo; ask; '$tokend' fleet status

Let c catch up:

  kill -CONT $sync; sleep 1; ask

END
wait
