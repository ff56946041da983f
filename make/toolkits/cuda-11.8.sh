#!/usr/bin/env bash
# Unpacks Debian 12's CUDA 11.8, and the GCC 11 that it needs, into a folder. Installs nothing.
set -euo pipefail
mkdir -p "$1"/{lists/partial,packages,root}
cd "$1"

echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
  "http://deb.debian.org/debian bookworm main non-free" >sources.list
apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=-
  -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD")
"${apt[@]}" update
(cd packages && "${apt[@]}" download nvidia-cuda-toolkit nvidia-cuda-dev libcub-dev libthrust-dev \
  libcu++-dev cpp-11 gcc-11 g++-11 libgcc-11-dev libstdc++-11-dev)
for package in packages/*.deb; do
  dpkg-deb --fsys-tarfile "$package" | tar --extract --directory root \
    --exclude='libcu[bfrs]*_static*.a' --exclude='libn[pv]*_static*.a'
done

# Debian spreads the toolkit over /usr. nvcc and CMake expect it in one folder.
usr=$PWD/root/usr
mkdir -p bin nvvm
cp -a "$usr"/lib/nvidia-cuda-toolkit/bin/{nvcc,cicc,crt} "$usr"/bin/{cudafe++,fatbinary,nvlink,ptxas} bin
ln -sfn "$usr/lib/nvidia-cuda-toolkit/libdevice" nvvm/libdevice
ln -sfn "$usr/include" include
ln -sfn "$usr/lib/x86_64-linux-gnu" lib64
cat >bin/nvcc.profile <<'PROFILE'
TOP = $(_HERE_)/..
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64"
PROFILE

# This link leads out of the folder, to a library that the system has.
ln -sf "$(g++ -print-file-name=libstdc++.so.6)" "$usr/lib/gcc/x86_64-linux-gnu/11/libstdc++.so"
