#include "allocations.hpp"

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "harness.hpp"

namespace {

constexpr std::align_val_t kUsualAlignment{alignof(std::max_align_t)};
std::atomic<size_t> allocations{0};

}  // namespace

size_t test::heap_allocations() { return allocations; }

// The ABI has no such query, and these tests build without a CUDA toolkit, so ask the driver.
size_t test::free_device_bytes() {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  EXPECT(driver != nullptr);
  const auto query = reinterpret_cast<int (*)(size_t*, size_t*)>(dlsym(driver, "cuMemGetInfo_v2"));
  size_t unused = 0, total = 0;
  EXPECT(query != nullptr && query(&unused, &total) == 0);
  return unused;
}

// The array forms call these.
void* operator new(size_t size, std::align_val_t alignment, const std::nothrow_t&) noexcept {
  ++allocations;
  void* memory = nullptr;
  const auto boundary = static_cast<size_t>(std::max(alignment, kUsualAlignment));
  return posix_memalign(&memory, boundary, size) == 0 ? memory : nullptr;
}
void* operator new(size_t size, std::align_val_t alignment) {
  if (void* memory = operator new(size, alignment, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void* operator new(size_t size, const std::nothrow_t&) noexcept {
  return operator new(size, kUsualAlignment, std::nothrow);
}
void* operator new(size_t size) { return operator new(size, kUsualAlignment); }

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { std::free(memory); }
