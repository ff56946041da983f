// Making each allocation of a call fail in turn.
#pragma once

#include "drive.hpp"

namespace test {

struct Allocator {
  const char* name;
  bool (*fail_after)(long);  // as fail_allocation_after
  size_t (*live)();
};

// The call makes and frees a handle. It must give a status and leave nothing behind.
void expect_no_leak(const std::function<fastbev_status()>& call, const Allocator& allocator);

// The status of opening and closing a pipeline whose engine allocates nothing.
fastbev_status try_idle_pipeline(const OpenBundle& bundle, fastbev_pipeline_options options);

}  // namespace test
