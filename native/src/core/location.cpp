#include "core/location.hpp"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstdint>
#include <cstring>

#include "fastbev.h"

namespace fastbev::detail {
namespace {

// From the driver's stable ABI, restated so that CPU-only builds can refuse device pointers too.
using GetAttributes = int (*)(unsigned count, int* attributes, void** values, uint64_t pointer);
constexpr int kMemoryType = 2, kIsManaged = 8, kDeviceOrdinal = 9;
constexpr unsigned kPinnedMemory = 1, kDeviceMemory = 2;

std::atomic<GetAttributes> get_attributes{nullptr};
std::atomic<unsigned long long> loads_searched{0};

int find_driver(dl_phdr_info* library, size_t, void* loads) {
  *static_cast<unsigned long long*>(loads) = library->dlpi_adds;
  if (library->dlpi_adds == loads_searched) return -1;  // nothing was loaded since the last search
  return std::strstr(library->dlpi_name, "libcuda.so") != nullptr ? 1 : 0;
}

GetAttributes loaded_driver() {
  if (const GetAttributes known = get_attributes) return known;
  unsigned long long loads = 0;
  if (dl_iterate_phdr(find_driver, &loads) == 1) {
    if (void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
      get_attributes = reinterpret_cast<GetAttributes>(dlsym(driver, "cuPointerGetAttributes"));
    }
  }
  loads_searched = loads;
  return get_attributes;
}

}  // namespace

Location locate(const void* pointer) {
  const GetAttributes query = loaded_driver();
  unsigned type = 0, managed = 0;
  int device = 0;
  int attributes[] = {kMemoryType, kIsManaged, kDeviceOrdinal};
  void* values[] = {&type, &managed, &device};
  // The query fails until the application has started CUDA, and no device memory exists till then.
  if (query == nullptr || query(3, attributes, values, reinterpret_cast<uintptr_t>(pointer)) != 0) {
    return {FASTBEV_HOST, false};
  }
  return {type == kDeviceMemory ? device : FASTBEV_HOST, managed != 0 || type == kPinnedMemory};
}

}  // namespace fastbev::detail
