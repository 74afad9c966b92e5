#!/bin/sh
[ "$1 $2" = "--cluster-metadata-decoder --files" ] || exit 1
IFS=,
for file in $3; do
	echo "Dumping $file"
	cat "$file" || exit
done
