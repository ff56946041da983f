#pragma once

#include <cstddef>

namespace test {

// Calls of operator new so far, from any thread, the library's included.
size_t heap_allocations();

// Those of them that have not been deleted.
size_t live_allocations();

// Lets so many more calls of operator new succeed, and makes the one after them fail. A negative
// count cancels that. Returns whether an earlier failure was still to come.
bool fail_allocation_after(long count);

// Unused bytes on the device that this thread used last.
size_t free_device_bytes();

}  // namespace test
