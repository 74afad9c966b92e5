#!/bin/bash
# Usage: run.sh DIR
#
# Boots a copy of the image in DIR once for each file in checks/, with no
# network, and reports. It runs at the top of the checkout, after "make package".
# A check passes only by saying so: one that never ran counts as failed.
set -euo pipefail

dir=$1
disk=$dir/disk.img
trap 'rm -f "$disk" "$dir/payload.tar"' EXIT

cp --sparse=always "$dir/root.img" "$disk"
mapfile -t sources < <(find api cmd -name openapi.yaml -o -name '*.mk')
# The guest has no Go, so its "make install" gets the package's binary as build/tokend.
tar -cf "$dir/payload.tar" --owner=0 --group=0 --transform='s|^build/deb/amd64/|build/|' \
	Makefile systemd docs "${sources[@]}" "$dir"/{etcd,release.deb} build/deb/amd64/{tokend,notices} build/tokend_*_amd64.deb

# A busy host stalls the guest, which must not take that for broken hardware.
slow_host='no_timer_check nosoftlockup nvme_core.io_timeout=600 nvme_core.admin_timeout=600'

passed=0 failed=0
for checks in systemd/boot/checks/*.sh; do
	boot=$(basename "$checks" .sh)
	echo "# boot $boot (console: $dir/$boot.console)"
	timeout --foreground 1800 qemu-system-x86_64 -nodefaults -display none -no-reboot -nic none \
		-machine q35,accel=tcg -cpu qemu64,+rdrand -smp 2 -m 1G \
		-kernel "$dir/vmlinuz" -append "root=/dev/nvme0n1 rootwait rw console=ttyS0 panic=-1 quiet mitigations=off $slow_host CHECKS=$boot" \
		-drive "if=none,id=root,format=raw,cache=unsafe,file=$disk" \
		-drive "if=none,id=payload,format=raw,file=$dir/payload.tar" \
		-device nvme,serial=test -device nvme-ns,drive=root -device nvme-ns,drive=payload \
		-serial "file:$dir/$boot.console" -serial stdio </dev/null |
		stdbuf -oL tr -d '\r' | tee "$dir/$boot.report" || echo "# qemu failed or ran out of time"

	while read -r name; do
		if grep -q "^ok $name " "$dir/$boot.report"; then
			passed=$((passed + 1))
		else
			failed=$((failed + 1))
			grep -qx "FAIL $name" "$dir/$boot.report" || echo "FAIL $name: did not run to its end"
		fi
	done < <(sed -n 's/^check_\(.*\)() {$/\1/p' "$checks")
done

echo "$passed passed, $failed failed"
[ "$failed" = 0 ] && [ "$passed" != 0 ]
