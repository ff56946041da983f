#!/usr/bin/env bash
# Run in a build folder by its fastbev_release target. Writes four archives and their checksums to
# archives/. All unpack into one folder, NAME.
set -euo pipefail
cmake=$1 objcopy=$2 name=$3 libdir=$4
stage=$PWD/staged
archives=$PWD/archives
rm -rf "$stage" "$archives"
mkdir "$archives"

for part in shared static headers; do
  DESTDIR='' "$cmake" --install . --component $part --prefix "$stage/$part/$name" >/dev/null
done

# A debugger looks in .debug beside a library for the file that its debug link names.
debug=$stage/debug/$name/$libdir/.debug
mkdir -p "$debug"
shared=$(realpath "$stage/shared/$name/$libdir/libfastbev.so")
symbols=$debug/${shared##*/}.debug
"$objcopy" --only-keep-debug "$shared" "$symbols"
"$objcopy" --strip-all --add-gnu-debuglink="$symbols" "$shared"

# A static library's debug information is of use only when linking, so it is kept whole.
static=$stage/static/$name/$libdir/libfastbev.a
cp "$static" "$debug"
"$objcopy" --strip-unneeded --enable-deterministic-archives "$static"

cd "$archives"
for part in shared static headers debug; do
  tar --create --gzip --file "$name-$part.tar.gz" --directory "$stage/$part" --sort=name \
    --owner=0 --group=0 --numeric-owner --mode=go=rX --mtime="@${SOURCE_DATE_EPOCH:-$(date +%s)}" \
    "$name"
done
sha256sum ./*.tar.gz >"$name.sha256"
echo "$name: libfastbev.so has $(stat --format=%s "$shared") bytes, stripped"
rm -rf "$stage"
