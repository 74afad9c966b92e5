#!/bin/bash
# Usage: test.sh IMAGE
#
# Runs the image under podman with no network, no capability and a read-only
# root. Each command is a container of its own, so they share only the volumes.
set -Eeuo pipefail

image=$1
name=tokend-test-$$
trap 'echo "FAIL at line $LINENO: $BASH_COMMAND" >&2 && podman logs "$name" >&2' ERR
trap 'podman rm -fi -t 0 "$name" >/dev/null; podman volume rm -f "$name"-{store,socket,state} >/dev/null' EXIT

# podman's default limits are higher than some hosts allow.
options=(--pull never --network none --cap-drop all --security-opt no-new-privileges --read-only
	--ulimit nofile=1024:1024 --ulimit nproc=1024:1024
	-v "$name-socket:/run/tokend" -v "$name-state:/var/lib/tokend")

tokend() {
	podman run --rm -i --no-healthcheck "${options[@]}" -v "$name-store:/etc/tokend" "$image" "$@"
}

# exits STATUS COMMAND...
exits() {
	local status=0
	"${@:2}" || status=$?
	[ "$status" = "$1" ]
}

ask() {
	curl -q -sS -m 60 --noproxy '*' -o /dev/null -w '%{http_code}' --unix-socket "$socket" \
		-H "Authorization: Bearer $token" http://tokend/v1/auth?scope=deploy
}

token=$(tokend create ci --scope deploy </dev/null)
podman run --detach --name "$name" "${options[@]}" -v "$name-store:/etc/tokend:ro" "$image" >/dev/null
socket=$(podman volume inspect --format '{{.Mountpoint}}' "$name-socket")/tokend.sock
until podman healthcheck run "$name" >/dev/null; do
	((SECONDS < 120))
	sleep 0.2
done
[ "$(stat -c %u "/proc/$(podman inspect --format '{{.State.Pid}}' "$name")/")" = 65532 ]
echo "ok: it starts as user 65532 and is healthy"

[ "$(podman export "$name" | tar -tv | awk '/^-/ && $3 > 0 {print $NF}' | sort | xargs)" = 'usr/bin/tokend usr/share/doc/tokend/copyright' ]
echo "ok: its only files are the binary and the licence notices"

[ "$(ask)" = 200 ]
tokend verify --scope deploy <<<"$token" >/dev/null
tokend delete ci </dev/null
[ "$(ask)" = 401 ]
exits 1 tokend verify <<<"$token" >/dev/null
echo "ok: it accepts a token, and refuses it once deleted"

echo '{' >"$(podman volume inspect --format '{{.Mountpoint}}' "$name-store")/token.shadow"
exits 1 podman healthcheck run "$name" >/dev/null
echo "ok: a bad store fails the health check"

podman stop --time 60 "$name" >/dev/null
[ "$(podman inspect --format '{{.State.ExitCode}}' "$name")" = 0 ]
test -s "$(podman volume inspect --format '{{.Mountpoint}}' "$name-state")/usage.db"
echo "ok: it stops cleanly and saves usage"
