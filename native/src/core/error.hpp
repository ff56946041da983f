// Failures are exceptions inside the library, and statuses at its boundary.
#pragma once

#include <cinttypes>
#include <exception>
#include <new>

#include "fastbev.h"

namespace fastbev::detail {

// Holds its text in place, so that running out of memory can be reported too.
struct Failure {
  fastbev_status status;
  char text[512];
};

[[noreturn]] void fail(fastbev_status status, const char* format, ...)
    __attribute__((format(printf, 2, 3)));

fastbev_status record_failure(fastbev_status status, const char* text) noexcept;

template <class Body>
fastbev_status guarded(Body&& body) noexcept {
  try {
    body();
    return FASTBEV_OK;
  } catch (const Failure& failure) {
    return record_failure(failure.status, failure.text);
  } catch (const std::bad_alloc&) {
    return record_failure(FASTBEV_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& exception) {
    return record_failure(FASTBEV_INTERNAL_ERROR, exception.what());
  }
}

}  // namespace fastbev::detail

#define FASTBEV_REQUIRE(condition, ...) \
  ((condition) ? void() : ::fastbev::detail::fail(FASTBEV_INVALID_ARGUMENT, __VA_ARGS__))

#define FASTBEV_NOT_NULL(pointer) FASTBEV_REQUIRE((pointer) != nullptr, #pointer " is null")
