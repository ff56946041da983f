// Memory, streams and events of a CUDA device. Declared without CUDA's headers, and absent from
// CPU-only builds.
#pragma once

#include "build.hpp"
#include "core/error.hpp"
#include "core/lazy.hpp"
#include "core/portable.hpp"

namespace fastbev::detail::cuda {

struct Queue {
  int device;
  fastbev_stream stream;
};

int device_count();
void require_device(int device);
void describe_device(int device, fastbev_device_info& info);

void* allocate(int device, size_t size, bool pinned);
void release(void* memory) noexcept;
void transfer(Queue queue, void* to, const void* from, size_t size);

fastbev_stream create_stream(int device);
void synchronize(Queue queue);
void destroy_stream(fastbev_stream stream) noexcept;

fastbev_event create_event(int device);
void record(Queue queue, fastbev_event event);
float milliseconds_between(fastbev_event start, fastbev_event stop);
void destroy_event(fastbev_event event) noexcept;

void copy(Queue queue, void* to, const void* from, size_t size);
// Both are aligned and padded to 16 bytes. It sets `spoiled` if a number is not finite.
void copy_finite(Queue queue, float* to, const float* from, size_t count, int32_t* spoiled);

}  // namespace fastbev::detail::cuda

// Runs a statement with the names above in scope, or fails in a CPU-only build, where the
// discarded statement needs no definitions.
#define FASTBEV_ON_CUDA(...)                                                                 \
  do {                                                                                       \
    using namespace ::fastbev::detail::cuda;                                                 \
    if constexpr (sizeof(FASTBEV_CUDA_ARCHITECTURES) > 1) {                                  \
      __VA_ARGS__;                                                                           \
    } else {                                                                                 \
      ::fastbev::detail::fail(FASTBEV_UNSUPPORTED,                                           \
                              "this build of fastbev has no CUDA: put nvcc on the PATH and " \
                              "rebuild with -DFASTBEV_CUDA=ON (for pip, -C cmake.define."    \
                              "FASTBEV_CUDA=ON)");                                           \
    }                                                                                        \
  } while (false)
