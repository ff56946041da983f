// For clang-tidy only. Clang's CUDA prelude includes this header of cuRAND, which we do not need.
#pragma once

// Clang lacks these two for some of the types that nvcc has them for.
template <class T>
__device__ T __ldcs(const T* from);
template <class T>
__device__ void __stcs(T* to, T value);
