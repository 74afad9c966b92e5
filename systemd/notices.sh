#!/bin/sh
# Usage: notices.sh GO
#
# Prints the licence notices of all the code that GO links into tokend for the
# GOARCH in the environment. It runs at the top of the checkout.
#
# Those are the notice files in the directory of each linked package, and in the
# directories above it as far as its module's root. A module with none is an error.
set -eu
export CGO_ENABLED=0 GOOS=linux LC_ALL=C

go=$1
tab=$(printf '\t')
goroot=$($go env GOROOT)

# Each line is a module's name and version, its root, and a package's directory.
packages=$($go list -deps -f '{{if .Standard}}Go '"$($go env GOVERSION)$tab$goroot$tab"'{{.Dir}}
{{- else if not .Module.Main}}{{.Module.Path}} {{.Module.Version}}'"$tab{{.Module.Dir}}$tab"'{{.Dir}}{{end}}' ./cmd/tokend)

# notices_in DIR prints the names of the notice files in DIR.
notices_in() {
	find "$1" -maxdepth 1 -type f ! -name '*.go' \
		\( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'copyright*' -o -iname 'notice*' -o -iname 'patents*' \)
}

files=$(echo "$packages" | while IFS=$tab read -r module root dir; do
	found=
	while :; do
		found=$found$(notices_in "$dir")'
'
		[ "${#dir}" -gt "${#root}" ] || break
		dir=${dir%/*}
	done
	found=$(echo "$found" | grep . || true)
	# Distributions move Go's licence out of GOROOT. x/sys has the same text.
	if [ "$root" = "$goroot" ] && [ ! -f "$goroot/LICENSE" ]; then
		root=$($go list -m -f '{{.Dir}}' golang.org/x/sys)
		found=$root/LICENSE
	fi
	if [ -z "$found" ]; then
		echo "$module has no licence file" >&2
		exit 1
	fi
	echo "$found" | while read -r file; do
		printf '%s\t%s\n' "$module: ${file#"$root"/}" "$file"
	done
done)

echo "The tokend binary includes the code named below. These notices cover that code alone."
echo "$files" | sort -u | while IFS=$tab read -r title file; do
	printf '\n======== %s\n\n' "$title"
	cat "$file"
done
