#!/bin/sh
# Usage: install.sh install DESTDIR PREFIX BINARY NATIVE
#        install.sh uninstall DESTDIR PREFIX
#
# The one list of what tokend installs, for "make install" and for the package.
# It runs at the top of the checkout. The manual and the completions come from
# the tokend at NATIVE, since BINARY may be for another architecture.
set -eu
umask 022

verb=$1 destdir=$2 prefix=${3%/} binary=${4-} native=${5-}
root=$destdir$prefix
store=/etc/tokend/token.shadow
sockets='tokend.socket tokend-saslauthd.socket tokend-metrics.socket'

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
	$1 644 lib/systemd/system/tokend.service service_unit
	for socket in $sockets; do
		$1 644 "lib/systemd/system/$socket" cat "systemd/units/$socket"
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
	$1 644 share/tokend/openapi.yaml cat api/openapi.yaml
	find docs -type f | while read -r file; do
		$1 644 "share/doc/tokend/${file#docs/}" cat "$file"
	done
}

service_unit() {
	sed "s|^ExecStart=/usr/|ExecStart=$prefix/|" systemd/units/tokend.service
}

# put ends with a rename, so that a running daemon never meets half a binary.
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
			[ -e "$store" ] || [ -L "$store" ] || "$root/bin/tokend" init --file "$store"
			systemctl enable --now tokend.socket
		else
			systemctl try-restart tokend.service
		fi
	elif [ -z "$destdir" ]; then
		echo "Installed $root/bin/tokend. No service was set up: that needs a running systemd and PREFIX=/usr/local or /usr." >&2
	fi
	;;
uninstall)
	if is_live && [ -e "$root/lib/systemd/system/tokend.socket" ]; then
		# shellcheck disable=SC2086 # $sockets is a list.
		systemctl disable --now $sockets tokend.service
	fi
	each_file remove
	rm -rf "$root/share/tokend" "$root/share/doc/tokend"
	if is_live; then
		systemctl daemon-reload
	fi
	;;
esac
