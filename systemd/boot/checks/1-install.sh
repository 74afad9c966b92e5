# shellcheck shell=bash disable=SC2154
# The first boot: the package on a fresh system. Checks build on those before
# them. The files "token" and "mail-token" hold secrets for later ones.

check_the_package_installs() {
	apt-get install -y "$deb"
	is "$(systemctl is-enabled tokend.socket)" enabled
	is "$(systemctl is-active tokend.socket)" active
	is "$(stat -c '%a %U:%G' "$store")" '640 root:tokend'
	is "$(stat -c '%a %U:%G' "$socket")" '660 root:tokend-clients'
	silent dpkg --verify tokend
	man --where tokend
	test -s /usr/share/bash-completion/completions/tokend
	test -s /usr/share/zsh/vendor-completions/_tokend
	test -s /usr/share/fish/vendor_completions.d/tokend.fish
}

check_a_member_gets_200_right_after_create() {
	useradd -G tokend-clients member
	useradd stranger
	(umask 077 && tokend create ci --scope deploy >token)
	is "$(auth "$(<token)")" 200
	is "$(auth wrong)" 401
	is "$(as member tokend verify --scope deploy --json <token | jq -r .id)" ci
}

check_the_socket_refuses_any_other_user() {
	exits 7 ask stranger /healthz
	exits 3 as stranger tokend verify <token 2>error
	grep 'permission denied' error
}

check_a_member_can_neither_read_the_store_nor_flush() {
	exits 1 as member cat "$store"
	is "$(ask member /v1/cache/flush -X POST)" 403
	tokend cache flush
	eventually logged 'uid=0\b'
}

check_the_daemon_is_confined() {
	local pid
	pid=$(service MainPID)
	is "$(awk '/^Uid:/ {print $2}' "/proc/$pid/status")" "$(id -u tokend)"
	grep -x 'CapBnd:.0*' "/proc/$pid/status"
	grep -x 'NoNewPrivs:.1' "/proc/$pid/status"
	grep -x 'Seccomp:.2' "/proc/$pid/status"
	grep -E '^Max core file size +0 +0 ' "/proc/$pid/limits"
	test "$(readlink "/proc/$pid/ns/net")" != "$(readlink /proc/1/ns/net)"
	# The kernel gives these files to root once a process cannot be dumped or traced.
	is "$(stat -c %U "/proc/$pid/mem")" root
	as tokend test -r "$store"
	exits 1 as tokend test -w "$store"
	exits 1 as tokend test -w /etc/tokend
	exits 1 nsenter --mount --target "$pid" test -w "$store"
}

check_nobody_else_can_plant_a_file_or_hold_a_lock() {
	eventually test -e /var/lib/tokend/last-use.json
	is "$(stat -c '%a %U' /var/lib/tokend /var/lib/tokend/*.lock "$store.lock" /run/tokend | xargs)" \
		'750 tokend 600 tokend 600 root 755 root'
	exits 1 as member test -x /var/lib/tokend
	exits 1 as tokend test -r "$store.lock"
}

check_exposure_is_at_most_one() {
	systemd-analyze security --threshold=10 tokend.service >rating
	echo "# $(grep -o 'exposure level.*[0-9]' rating)" >&3
}

check_a_revocation_holds_at_once_and_is_logged() {
	local token
	token=$(tokend create brief)
	is "$(auth "$token")" 200
	tokend delete brief
	is "$(auth "$token")" 401
	eventually logged 'id=brief'
}

check_reload_flushes_the_cache() {
	local pid
	pid=$(service MainPID)
	is "$(auth "$(<token)")" 200
	status_is '.cache.entries > 0'
	systemctl reload tokend
	eventually status_is '.cache.entries == 0'
	service_is MainPID "$pid"
}

restart_three_times() {
	local pid
	for _ in 1 2 3; do
		pid=$(service MainPID)
		systemctl restart tokend
		test "$(service MainPID)" != "$pid"
		eventually status_is '.cache.hits > 0'
	done
}

check_a_restart_loses_no_connection() {
	under_load "$(<token)" restart_three_times
}

check_the_service_comes_back_after_sigkill() {
	kill -KILL "$(service MainPID)"
	# No request is sent meanwhile, so it is not the socket that brings it back.
	eventually service_is NRestarts 1
	eventually service_is SubState running
	is "$(auth "$(<token)")" 200
}

fed_since() {
	[ "$(service WatchdogTimestampMonotonic)" != "$1" ]
}

# The unit's own timeout is used, since a busy host could starve a shorter one.
check_the_daemon_feeds_the_watchdog_and_is_replaced_when_stuck() {
	local pid
	pid=$(service MainPID)
	eventually fed_since "$(service WatchdogTimestampMonotonic)"
	eventually fed_since "$(service WatchdogTimestampMonotonic)"
	service_is MainPID "$pid"
	kill -STOP "$pid"
	eventually logged 'Watchdog timeout'
	kill -CONT "$pid" || true # so that it need not wait for SIGKILL
	eventually service_is NRestarts 2
	is "$(auth "$(<token)")" 200
}

check_a_bad_store_fails_closed_until_the_backup_is_restored() {
	cp -p "$store" backup
	echo '{' >"$store"
	systemctl restart tokend
	is "$(auth "$(<token)")" 503
	is "$(ask member /readyz)" 503
	install -m 640 -g tokend backup "$store.new"
	mv "$store.new" "$store"
	is "$(auth "$(<token)")" 200
}

check_reinstalling_keeps_the_store_and_loses_no_connection() {
	local before pid
	before=$(fingerprint) pid=$(service MainPID)
	under_load "$(<token)" dpkg -i "$deb"
	is "$(fingerprint)" "$before"
	test "$(service MainPID)" != "$pid"
}

check_the_metrics_socket_serves_metrics_and_no_verdict() {
	documented install Metrics
	curl -fsS http://127.0.0.1:9471/metrics >metrics
	grep '^tokend_' metrics
	grep '^process_start_time_seconds ' metrics
	grep '^process_open_fds [1-9]' metrics
	grep '^process_resident_memory_bytes [1-9]' metrics
	grep '^process_max_fds [1-9]' metrics
	is "$(curl -s -o /dev/null -w '%{http_code}' -H "X-Api-Key: $(<token)" http://127.0.0.1:9471/v1/auth)" 404
}

check_the_saslauthd_socket_answers() {
	tokend create mail --scope smtp >mail-token
	documented install saslauthd 1
	as member testsaslauthd -f /run/tokend/saslauthd.sock -s smtp -u mail -p "$(<mail-token)"
	exits 255 as member testsaslauthd -f /run/tokend/saslauthd.sock -s imap -u mail -p "$(<mail-token)"
	exits 255 as stranger testsaslauthd -f /run/tokend/saslauthd.sock -s smtp -u mail -p "$(<mail-token)"
}

check_chrooted_postfix_logs_in() {
	documented install saslauthd 2
	printf '%s\n' 'pwcheck_method: saslauthd' 'mech_list: PLAIN' 'saslauthd_path: /run/tokend/saslauthd.sock' \
		>/etc/postfix/sasl/smtpd.conf
	postconf -e smtpd_sasl_auth_enable=yes cyrus_sasl_config_path=/etc/postfix/sasl smtpd_peername_lookup=no
	postconf -F smtp/inet/chroot=y
	postfix start
	curl -sS -u "mail:$(<mail-token)" -X NOOP smtp://127.0.0.1
	exits 67 curl -sS -u mail:wrong -X NOOP smtp://127.0.0.1
	postfix stop
}

check_the_tcp_drop_in_opens_verdicts_alone() {
	exits 7 curl -s http://127.0.0.1:9470/healthz
	documented install TCP 1
	curl -fsS -H "X-Api-Key: $(<token)" http://127.0.0.1:9470/v1/auth
	is "$(curl -s -o /dev/null -w '%{http_code}' -X POST http://127.0.0.1:9470/v1/cache/flush)" 404
	is "$(auth "$(<token)")" 200
}

new_certificate() {
	openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout privkey.pem -out fullchain.pem
}

check_the_tls_drop_in_serves_a_certificate_that_reload_renews() {
	new_certificate
	documented install TCP 2
	curl -fsS --cacert fullchain.pem -H "X-Api-Key: $(<token)" https://localhost:9470/v1/auth
	new_certificate
	install -m 640 -g tokend fullchain.pem /etc/tokend/tls.crt
	install -m 640 -g tokend privkey.pem /etc/tokend/tls.key
	exits 60 curl -sS --cacert fullchain.pem https://localhost:9470/healthz
	systemctl reload tokend
	eventually curl -fsS --cacert fullchain.pem https://localhost:9470/healthz
}

check_verify_is_silent_on_every_unit_and_drop_in() {
	silent systemd-analyze verify tokend.service tokend{,-saslauthd,-metrics}.socket
}

check_last_use_is_saved_while_the_daemon_runs() {
	is "$(auth "$(tokend create busy)")" 200
	eventually was_used busy
	exits 1 logged 'cannot (save|watch|turn off|notify)|limit on open files'
}

check_a_token_is_used_just_before_shutdown() {
	is "$(auth "$(tokend create late)")" 200
	tokend create idle >/dev/null
}
