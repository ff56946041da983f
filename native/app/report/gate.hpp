#pragma once

#include "report/gpu.hpp"
#include "report/place.hpp"

namespace fastbev::app {

// Holds a stream while the host queues work. Without it, the GPU finishes a short stage before the
// next is launched, and the stages' timers measure the host.
class Gate {
 public:
  explicit Gate(const Place& place) : place_(place), word_(place.device, sizeof(uint32_t)) {
    *word() = ticket_;
  }

  void close() {
    if (std::exchange(closed_, true)) return;
    gpu::queue_wait(place_.device, place_.stream, word(), ++ticket_);
  }
  void open() {
    __atomic_store_n(word(), ticket_, __ATOMIC_SEQ_CST);
    closed_ = false;
  }

 private:
  uint32_t* word() const { return static_cast<uint32_t*>(word_.get()); }

  Place place_;
  PinnedBuffer word_;
  uint32_t ticket_ = 0;
  bool closed_ = false;
};

}  // namespace fastbev::app
