#!/usr/bin/env bash
# Lays out NVIDIA's wheels in a folder as a CUDA 13.0 toolkit that runs here and links for aarch64.
set -euo pipefail
python=$1
mkdir -p "$2"
cd "$2"

install=("$python" -m pip install --quiet --upgrade)
"${install[@]}" --target host 'cuda-toolkit[nvcc,nvvm,crt,cudart,cccl,nvtx]==13.0.*'
"${install[@]}" --target board --platform manylinux2014_aarch64 --only-binary :all: \
  'nvidia-cuda-runtime==13.0.*'

# nvcc looks here when its host compiler makes aarch64 code. The headers serve both processors.
target=host/nvidia/cu13/targets/aarch64-linux
mkdir -p $target
ln -sfn "$PWD/host/nvidia/cu13/include" $target/include
ln -sfn "$PWD/board/nvidia/cu13/lib" $target/lib
ln -sfn libcudart.so.13 $target/lib/libcudart.so
