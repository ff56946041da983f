#include "core/error.hpp"

#include <cstdarg>
#include <cstdio>

namespace fastbev::detail {
namespace {
thread_local char last_error[sizeof(Failure::text)] = "";
}

void fail(fastbev_status status, const char* format, ...) {
  Failure failure{status, ""};
  va_list arguments;
  va_start(arguments, format);
  (void)std::vsnprintf(failure.text, sizeof failure.text, format, arguments);
  va_end(arguments);
  throw Failure(failure);
}

fastbev_status record_failure(fastbev_status status, const char* text) noexcept {
  (void)std::snprintf(last_error, sizeof last_error, "%s", text);
  return status;
}

}  // namespace fastbev::detail

const char* fastbev_last_error(void) { return fastbev::detail::last_error; }
