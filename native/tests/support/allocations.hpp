#pragma once

#include <cstddef>

namespace test {

// Calls of operator new so far, from any thread, the library's included.
size_t heap_allocations();

// Unused bytes on the device that this thread used last.
size_t free_device_bytes();

}  // namespace test
