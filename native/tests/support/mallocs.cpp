// Stands between the process and glibc's allocator.
#include <atomic>
#include <cerrno>
#include <cstdlib>

#include "allocations.hpp"

#ifndef __has_feature
#define __has_feature(feature) 0
#endif

namespace {

constexpr long kNever = -1, kExhausted = -2;
std::atomic<long> until_exhausted{kNever};
std::atomic<size_t> live{0};

}  // namespace

size_t test::live_mallocs() { return live; }
bool test::exhaust_malloc_after(long count) { return until_exhausted.exchange(count) >= 0; }

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || !defined(__GLIBC__) || \
    __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)

bool test::malloc_can_fail() { return false; }

#else

bool test::malloc_can_fail() { return true; }

namespace {

bool exhausted() {
  long left = until_exhausted;
  while (left >= 0 && !until_exhausted.compare_exchange_weak(left, left ? left - 1 : kExhausted)) {
  }
  if (left != 0 && left != kExhausted) return false;
  errno = ENOMEM;
  return true;
}

void* counted(void* memory) {
  live += memory != nullptr;
  return memory;
}

}  // namespace

extern "C" {

void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);
void __libc_free(void*);

void* malloc(size_t size) noexcept { return exhausted() ? nullptr : counted(__libc_malloc(size)); }

void* calloc(size_t count, size_t size) noexcept {
  return exhausted() ? nullptr : counted(__libc_calloc(count, size));
}

void* realloc(void* old, size_t size) noexcept {
  if (old == nullptr) return malloc(size);
  return exhausted() ? nullptr : __libc_realloc(old, size);
}

int posix_memalign(void** memory, size_t alignment, size_t size) noexcept {
  *memory = exhausted() ? nullptr : counted(__libc_memalign(alignment, size));
  return *memory == nullptr ? ENOMEM : 0;
}

void free(void* memory) noexcept {
  live -= memory != nullptr;
  __libc_free(memory);
}
}

#endif
