#!/bin/sh
# Usage: install.sh install DESTDIR PREFIX BINARY NOTICES NATIVE
#        install.sh uninstall DESTDIR PREFIX
#
# The one list of what tokend installs, for "make install" and for the package.
# It runs at the top of the checkout. The manual and the completions come from
# the tokend at NATIVE, since BINARY may be for another architecture.
set -eu
umask 022

verb=$1 destdir=$2 prefix=${3%/} binary=${4-} notices=${5-} native=${6-}
root=$destdir$prefix
store=/etc/tokend/token.shadow
units=$(ls systemd/units)

case $3 in
/*) ;;
*)
	echo "PREFIX must be an absolute path, not '$3'" >&2
	exit 2
	;;
esac

# Debian's zsh does not look in /usr/share/zsh/site-functions.
zsh=site-functions
if [ "$prefix" = /usr ] && [ -e /etc/debian_version ]; then
	zsh=vendor-completions
fi

# each_file ACTION calls ACTION MODE PATH COMMAND... for each installed file,
# where COMMAND prints its content.
each_file() {
	$1 755 bin/tokend cat "$binary"
	for unit in $units; do
		$1 644 "lib/systemd/system/$unit" sed "/^Exec/s|/usr/bin/tokend|$prefix/bin/tokend|" "systemd/units/$unit"
	done
	$1 644 lib/sysusers.d/tokend.conf cat systemd/sysusers.conf
	$1 644 lib/tmpfiles.d/tokend.conf cat systemd/tmpfiles.conf
	$1 644 share/man/man1/tokend.1 "$native" manual man
	$1 644 share/bash-completion/completions/tokend "$native" completion bash
	$1 644 "share/zsh/$zsh/_tokend" "$native" completion zsh
	$1 644 share/fish/vendor_completions.d/tokend.fish "$native" completion fish
	for file in systemd/drop-ins/*.conf; do
		$1 644 "share/tokend/${file#systemd/}" cat "$file"
	done
	find api -name openapi.yaml | while read -r file; do
		$1 644 "share/tokend/${file#api/}" cat "$file"
	done
	$1 644 share/doc/tokend/copyright cat "$notices"
	find docs -type f | while read -r file; do
		$1 644 "share/doc/tokend/${file#docs/}" cat "$file"
	done
}

# put ends with a rename, so that a running daemon never sees half a binary.
put() {
	mode=$1 path=$root/$2
	shift 2
	mkdir -p "${path%/*}"
	"$@" >"$path.new" || { rm -f "$path.new" && return 1; }
	chmod "$mode" "$path.new"
	mv -f "$path.new" "$path"
}

remove() {
	rm -f "$root/$2"
}

# is_live reports whether the files go where a running systemd looks for them.
is_live() {
	[ -z "$destdir" ] && [ -d /run/systemd/system ] && { [ "$prefix" = /usr ] || [ "$prefix" = /usr/local ]; }
}

case $verb in
install)
	[ -e "$root/lib/systemd/system/tokend.socket" ] && first=false || first=true
	each_file put
	if is_live; then
		systemd-sysusers tokend.conf
		systemd-tmpfiles --create tokend.conf
		systemctl daemon-reload
		if $first; then
			# tmpfiles leaves a directory that was already there as it is.
			chgrp tokend /etc/tokend
			chmod 2750 /etc/tokend
			[ -e "$store" ] || [ -L "$store" ] || "$root/bin/tokend" init --file "$store"
			systemctl enable --now tokend.socket
		else
			systemctl try-restart tokend.service tokend-admin.service tokend-sync.service
		fi
	elif [ -z "$destdir" ]; then
		echo "Installed $root/bin/tokend. No service was set up: that needs a running systemd and PREFIX=/usr/local or /usr." >&2
	fi
	;;
uninstall)
	if is_live && [ -e "$root/lib/systemd/system/tokend.socket" ]; then
		# What is installed may be an older version, with fewer units.
		installed=$(cd "$root/lib/systemd/system" && echo tokend*.socket tokend*.service)
		# shellcheck disable=SC2086 # $installed is a list.
		systemctl disable --now $installed
	fi
	each_file remove
	rm -rf "$root/share/tokend" "$root/share/doc/tokend"
	if is_live; then
		systemctl daemon-reload
	fi
	;;
esac
