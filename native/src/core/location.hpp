// Where a pointer's memory is.
#pragma once

namespace fastbev::detail {

struct Location {
  int device;     // FASTBEV_HOST for ordinary and pinned memory
  bool anywhere;  // managed or pinned: both the host and a device can use it
};

// Never starts CUDA, which would cost a host-only caller time and its freedom to fork.
Location locate(const void* pointer);

}  // namespace fastbev::detail
