#!/bin/bash
# Runs inside the virtual machine, as root. It calls each check_ function of the
# file that the kernel command line names, in order, and prints "ok NAME" or
# "FAIL NAME" with a trace. Any command that fails in a check fails the check.
# shellcheck disable=SC2034 # The checks use these variables.

checks=/srv/test/systemd/boot/checks/$(sed 's/.*CHECKS=//' /proc/cmdline).sh
deb=$(echo /srv/test/build/tokend_*.deb)
store=/etc/tokend/token.shadow
socket=/run/tokend/tokend.sock

# is GOT WANT
is() {
	[ "$1" = "$2" ] || { echo "got '$1', want '$2'" >&2 && return 1; }
}

# exits STATUS COMMAND...
exits() {
	local status=0
	"${@:2}" || status=$?
	is "$status" "$1"
}

# silent COMMAND... holds if COMMAND succeeds and prints nothing.
silent() {
	local output status=0
	output=$("$@" 2>&1) || status=$?
	is "$status$output" 0
}

# eventually COMMAND... retries for five minutes. No check depends on the machine
# being fast: emulation on a busy host can be a hundred times slower.
eventually() {
	local deadline=$((SECONDS + 300))
	until "$@"; do
		[ "$SECONDS" -lt "$deadline" ] || return 1
		sleep 0.5
	done
}

# as USER COMMAND...
as() {
	setpriv --reuid="$1" --regid="$(id -g "$1")" --init-groups "${@:2}"
}

# ask USER PATH CURL-OPTION... prints the status of a request on the unix socket.
ask() {
	as "$1" curl -sS -m 300 -o /dev/null -w '%{http_code}' --unix-socket "$socket" "${@:3}" "http://tokend$2"
}

# auth TOKEN prints the status that a member of tokend-clients gets for TOKEN.
auth() {
	ask member /v1/auth -H "Authorization: Bearer $1"
}

# service PROPERTY [UNIT]
service() {
	systemctl show --value -p "$1" "${2:-tokend.service}"
}

# service_is PROPERTY VALUE
service_is() {
	[ "$(service "$1")" = "$2" ]
}

# status_is FILTER holds if the jq FILTER is true of the daemon's status.
status_is() {
	tokend status --json | jq -e "$1"
}

# was_used ID
was_used() {
	tokend show "$1" --json | jq -e '.last_used != null'
}

# logged PATTERN
logged() {
	journalctl -u tokend.service -o cat | grep -E "$1"
}

# journal_has PATTERN looks at the lines of all three services and of the verbs.
journal_has() {
	journalctl -t tokend -o cat | grep -E "$1"
}

# manage USER METHOD PATH CURL-OPTION... calls the management API as the issuer.
manage() {
	as "$1" curl -fsS -m 300 --unix-socket /run/tokend/admin.sock -H "Authorization: Bearer $(<issuer.token)" \
		-H 'Content-Type: application/json' -X "$2" "${@:4}" "http://tokend$3"
}

# writes_only_the_stores_directory UNIT also checks that UNIT cannot command systemd.
writes_only_the_stores_directory() {
	local pid dir
	pid=$(service MainPID "$1")
	grep -x 'CapBnd:.0*' "/proc/$pid/status"
	nsenter --mount --target "$pid" test -w /etc/tokend
	exits 1 nsenter --mount --target "$pid" test -e /run/systemd/private
	for dir in /etc /usr/bin /run /var/lib/tokend /root; do
		exits 1 nsenter --mount --target "$pid" test -w "$dir"
	done
}

# documented PAGE HEADING [N] runs the commands that docs/PAGE.md shows under
# HEADING: every block, or the Nth alone.
documented() {
	local commands
	commands=$(awk -v heading="$2" -v wanted="${3-}" '
		/^```/ { in_block = ($0 == "```sh"); n += in_block && here; next }
		!in_block && sub(/^#+ /, "") { here = ($0 == heading) }
		in_block && here && (wanted == "" || wanted == n)
	' "/srv/test/docs/$1.md")
	test -n "$commands"
	eval "$commands"
}

# fingerprint prints what any write to the store, or change of its mode, alters.
fingerprint() {
	stat -c '%i %y %z %a %U:%G' "$store"
	sha256sum "$store"
}

# under_load TOKEN COMMAND... runs COMMAND while a client opens one connection
# after another, four at a time, and fails unless each one gets 200.
under_load() {
	rm -f answers stop
	while [ ! -e stop ]; do
		set +x
		as member curl -s -m 300 --parallel --parallel-immediate --parallel-max 4 -w '%{http_code}\n' \
			--unix-socket "$socket" -H 'Connection: close' -H "Authorization: Bearer $1" \
			'http://tokend/v1/auth?scope=deploy#[1-100]' >>answers 2>/dev/null || true
	done &
	trap 'touch stop' EXIT
	eventually test -s answers
	"${@:2}"
	touch stop
	wait $!
	is "$(sort -u answers)" 200
	echo "# $(wc -l <answers) connections" >&3
}

# shellcheck source=/dev/null
. "$checks"
cd /root || exit
exec 3>&1

mapfile -t names < <(sed -n 's/^check_\(.*\)() {$/\1/p' "$checks")
for name in "${names[@]}"; do
	began=$(date +%s)
	# Not the condition of an "if", where bash would ignore set -e.
	(
		shopt -s inherit_errexit
		set -euxo pipefail
		"check_$name"
	) >trace 2>&1
	# shellcheck disable=SC2181
	if [ $? = 0 ]; then
		echo "ok $name ($(($(date +%s) - began))s)"
	else
		echo "FAIL $name"
		{ tail -n 30 trace && journalctl -q --since "@$began" | tail -n 15; } | sed 's/^/    /'
	fi
done
