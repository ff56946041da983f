// File descriptors, and waits on them that SIGTERM and SIGINT cut short.
#pragma once

#include <poll.h>
#include <unistd.h>

#include <utility>
#include <vector>

namespace fastbev::app {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  int get() const { return number_; }

 private:
  int number_;
};

// The first signal asks for a stop, and any that comes over a second later ends the process.
void catch_signals();
bool stop_asked();

// Whether any is ready. It returns early once a stop is asked. A timeout of -1 is none.
bool wait_for(std::vector<pollfd>& files, int milliseconds);

}  // namespace fastbev::app
