#!/bin/bash
# Usage: image.sh DIR
#
# Builds DIR/root.img, a minimal Debian with systemd, and DIR/vmlinuz. The
# release, the mirrors and the way to reach them are those of this host's apt.
set -euo pipefail

out=$1
here=$(dirname "$0")

if [ "$(id -u)" != 0 ]; then
	echo "the boot test needs root to build its image" >&2
	exit 1
fi

# shellcheck disable=SC2016 # $(...) is apt's syntax here.
sources=$(apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' \
	'Identifier: Packages' 'Origin: Debian' | sort -u)
if [ -z "$sources" ]; then
	echo "apt knows no Debian mirror: run apt-get update on a Debian host" >&2
	exit 1
fi

options=$(apt-config dump Acquire::Check-Date Acquire::Check-Valid-Until Acquire::http Acquire::https Acquire::Retries)

mkdir -p "$out"
tree=$(mktemp -d)
trap 'rm -rf --one-file-system "$tree"' EXIT
chmod 755 "$tree"

# The kernel has its disk and file system drivers built in, so it is unpacked
# and not installed, and the image needs neither an initrd nor udev.
# shellcheck disable=SC1091,SC2016 # $1 is the hook's own argument.
mmdebstrap --quiet --mode=root --variant=apt --architectures=amd64 \
	--include=systemd-sysv,dbus,curl,jq,make,man-db,sudo,sasl2-bin,libsasl2-modules,postfix,nginx-light \
	--aptopt="Acquire::Languages \"none\"; $options" \
	--essential-hook='echo "postfix postfix/main_mailer_type select Local only" | chroot "$1" debconf-set-selections' \
	--essential-hook='echo "postfix postfix/mailname string guest.test" | chroot "$1" debconf-set-selections' \
	--essential-hook='echo "man-db man-db/auto-update boolean false" | chroot "$1" debconf-set-selections' \
	--customize-hook='cd "$1/tmp" && export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" &&
		apt-get -qq download $(apt-cache depends linux-image-cloud-amd64 | sed -n "s/^ *Depends: //p") &&
		dpkg-deb --extract linux-image-*.deb kernel && mv kernel/boot/vmlinuz-* ../vmlinuz && rm -r kernel ./*.deb' \
	"$(. /etc/os-release && echo "$VERSION_CODENAME")" "$tree" - <<<"$sources"

echo guest.test >"$tree/etc/hostname"
echo '127.0.0.1 localhost guest.test' >"$tree/etc/hosts"
: >"$tree/etc/resolv.conf"
install -m 644 "$here/boot-test.service" "$tree/etc/systemd/system/"
systemctl --quiet --root="$tree" enable boot-test.service
systemctl --quiet --root="$tree" disable postfix.service nginx.service
systemctl --quiet --root="$tree" mask getty.target timers.target

mv "$tree/vmlinuz" "$out/vmlinuz"
rm -f "$out/root.tmp"
mke2fs -q -t ext4 -d "$tree" "$out/root.tmp" 1G >/dev/null
mv "$out/root.tmp" "$out/root.img"
