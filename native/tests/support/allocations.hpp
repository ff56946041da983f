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

// As the last two, for the C library's allocator, which also serves operator new, fopen and throw.
// Here memory stays exhausted: all calls after the first failure fail too. A sanitizer has its own
// malloc, and then nothing fails.
bool malloc_can_fail();
size_t live_mallocs();
bool exhaust_malloc_after(long count);

// Unused bytes on the device that this thread used last.
size_t free_device_bytes();

}  // namespace test
