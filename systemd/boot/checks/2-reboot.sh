# shellcheck shell=bash disable=SC2154
# The second boot, on the disk that the first one left: what survives a reboot
# and a removal, and then "make install" in place of the package.

check_every_socket_answers_after_a_reboot() {
	silent systemctl list-units --failed --plain --no-legend 'tokend*'
	is "$(auth "$(<token)")" 200
	curl -fsS http://127.0.0.1:9471/readyz
	curl -fsS --cacert fullchain.pem -H "X-Api-Key: $(<token)" https://localhost:9470/v1/auth
	as member testsaslauthd -f /run/tokend/saslauthd.sock -s smtp -u mail -p "$(<mail-token)"
}

check_last_use_was_saved_at_shutdown() {
	was_used late
	tokend show idle --json | jq -e '.last_used == null and .tracked_since != null'
}

check_the_journal_and_the_state_folder_hold_no_secret() {
	journalctl -o export >journal
	grep -a 'id=brief' journal # so the first boot's lines are there
	exits 1 grep -r -F -f token -f mail-token journal /var/lib/tokend
}

check_the_commands_of_the_operating_page_run() {
	local leaked
	documented operating Health
	documented operating 'The audit log'
	documented operating 'Last use'

	leaked=$(tokend create leaked)
	documented operating 'Backup and restore' 1
	rm "$store"
	documented operating 'Backup and restore' 2
	is "$(auth "$(<token)")" 200
	is "$(auth "$leaked")" 401

	documented operating Rotation 1 >rotated
	is "$(auth "$(<token)")" 200
	documented operating Rotation 2
	is "$(auth "$(<token)")" 401
	tokend generate | tee token.txt >token
	documented operating Rotation 3
	is "$(auth "$(<token)")" 200
	is "$(auth "$(head -n 1 rotated)")" 200
}

check_the_service_cannot_open_a_port_itself() {
	install -D -m 644 /dev/stdin /run/systemd/system/tokend.service.d/port.conf <<<$'[Service]\nEnvironment=TOKEND_LISTEN=127.0.0.1:9472'
	systemctl daemon-reload
	exits 1 systemctl restart tokend
	eventually logged 'address family not supported by protocol'
	rm -r /run/systemd/system/tokend.service.d
	systemctl daemon-reload
	is "$(auth "$(<token)")" 200
}

check_removing_and_installing_again_keeps_every_token() {
	local before
	before=$(fingerprint)
	dpkg --remove tokend
	test ! -e "$socket"
	service_is MainPID 0
	dpkg -i "$deb"
	is "$(fingerprint)" "$before"
	is "$(auth "$(<token)")" 200
	curl -fsS http://127.0.0.1:9471/readyz
}

check_an_upgrade_neither_enables_a_disabled_socket_nor_hides_a_lost_store() {
	systemctl disable --now tokend{,-saslauthd,-metrics}.socket tokend.service
	mv "$store" lost
	dpkg -i "$deb"
	test ! -e "$store"
	mv lost "$store"
	exits 1 systemctl is-enabled tokend.socket
	exits 3 systemctl is-active tokend.socket
}

check_a_purge_keeps_the_store() {
	local before
	before=$(fingerprint)
	systemctl enable tokend{,-saslauthd,-metrics}.socket
	systemctl enable --now tokend
	rm -r /etc/systemd/system/tokend*.d
	dpkg --purge tokend
	is "$(fingerprint)" "$before"
	test ! -e /var/lib/tokend
	silent find /etc/systemd /usr/lib/systemd -name 'tokend*' ! -type d
}

check_make_install_sets_the_service_up_from_nothing() {
	rm -r /etc/tokend
	userdel tokend
	groupdel tokend-clients
	make -C /srv/test --old-file=build/{tokend,notices} install
	usermod -aG tokend-clients member
	documented install 'The first token'
	echo "$token" >token
	is "$(auth "$(<token)")" 200
	is "$(readlink "/proc/$(service MainPID)/exe")" /usr/local/bin/tokend
}

check_make_install_upgrades_and_loses_no_connection() {
	local pid
	pid=$(service MainPID)
	under_load "$(<token)" make -C /srv/test --old-file=build/{tokend,notices} install
	test "$(service MainPID)" != "$pid"
}

check_make_uninstall_leaves_only_the_store() {
	local before
	before=$(fingerprint)
	make -C /srv/test uninstall
	is "$(fingerprint)" "$before"
	service_is MainPID 0
	silent find /usr/local /etc/systemd /run/tokend -path '*tokend*' ! -type d
}
