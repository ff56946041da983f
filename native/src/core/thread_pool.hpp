// The process-wide pool that runs CPU kernels and builds plans.
#pragma once

#include <cstdint>

namespace fastbev::detail {

int thread_count();

void run_tasks(int64_t count, void (*task)(const void* context, int64_t index),
               const void* context);

// Calls body(0) to body(count - 1) in any order, allocating nothing, and rethrows a failure.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  run_tasks(
      count,
      [](const void* context, int64_t index) { (*static_cast<const Body*>(context))(index); },
      &body);
}

}  // namespace fastbev::detail
