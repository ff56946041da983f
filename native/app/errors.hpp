#pragma once

#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <string>

namespace fastbev::app {

// The command line is wrong, which has an exit status of its own.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// With the reason from errno.
[[noreturn]] inline void cannot(const char* verb, const std::string& path) {
  const char* reason = std::strerror(errno);
  throw std::runtime_error(std::string("cannot ") + verb + " " + path + ": " + reason);
}

}  // namespace fastbev::app
