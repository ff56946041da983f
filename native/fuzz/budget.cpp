#include "budget.hpp"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <new>

namespace {

constexpr size_t kUnlimited = SIZE_MAX;
thread_local size_t bytes_left = kUnlimited;

struct Uses {
  ~Uses() { std::fprintf(stderr, "%zu inputs reached the kernels\n", count); }
  size_t count = 0;
} uses;

}  // namespace

namespace fuzz {

Budget::Budget() { bytes_left = 4 << 20; }
Budget::~Budget() { bytes_left = kUnlimited; }

void count_use() { ++uses.count; }

void require(bool promise, const char* name) {
  if (promise) return;
  std::fprintf(stderr, "expected %s; the last error is '%s'\n", name, fastbev_last_error());
  std::abort();
}

bool succeeded(fastbev_status status, std::initializer_list<fastbev_status> refusals) {
  if (status == FASTBEV_OK) return true;
  require(std::count(refusals.begin(), refusals.end(), status) > 0, "another status");
  require(*fastbev_last_error() != 0, "a reason");
  return false;
}

void touch(const void* data, size_t size) {
  require(__asan_region_is_poisoned(const_cast<void*>(data), size) == nullptr, "readable memory");
}

}  // namespace fuzz

void* operator new(size_t size, std::align_val_t alignment) {
  if (size > bytes_left) throw std::bad_alloc();
  if (bytes_left != kUnlimited) bytes_left -= size;
  void* memory = nullptr;
  if (posix_memalign(&memory, std::max(size_t(alignment), sizeof memory), size) != 0) {
    throw std::bad_alloc();
  }
  return memory;
}
void* operator new(size_t size) { return operator new(size, std::align_val_t{16}); }

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { std::free(memory); }

// As for the buffer of a stable sort.
void* operator new(size_t size, const std::nothrow_t&) noexcept { return std::malloc(size); }
