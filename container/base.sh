#!/usr/bin/env bash
# base.sh FOLDER: writes the context of a base image, from this machine's release and apt mirror.
set -euo pipefail
folder=$1
as_root=()
((EUID == 0)) || as_root=(sudo)

release=$(. /etc/os-release && echo "${VERSION_CODENAME:-}")
mirror=$(apt-get indextargets --format '$(REPO_URI)' "Release: $release" 'Component: main' \
  'Identifier: Packages' | sed -n 1p)
if [[ -z $mirror ]]; then
  echo "apt knows no mirror of '$release': run apt-get update, on Debian or Ubuntu" >&2
  exit 1
fi

mkdir -p "$folder"
root=$(mktemp -d "$folder/root.XXXXXX")
# An interrupted debootstrap can leave /proc mounted inside.
trap '"${as_root[@]}" rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
"${as_root[@]}" debootstrap --variant=minbase "$release" "$root" "$mirror" | tail -n 3
"${as_root[@]}" tar -C "$root" -c --exclude='./dev/*' --exclude='*.deb' \
  --exclude='./var/lib/apt/lists/*' --exclude='./usr/share/locale/*' . >"$folder/root.part"
printf '%s\n' 'FROM scratch' 'ADD root.tar /' \
  'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' >"$folder/Containerfile"
mv "$folder/root.part" "$folder/root.tar"
