// What the targets share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "fastbev.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace fuzz {

// A small file may rightly describe gigabytes of work. While this lives, operator new gives out
// 4 MiB in all and then fails, so that such a file takes the path for running out of memory.
struct Budget {
  Budget();
  Budget(const Budget&) = delete;
  ~Budget();
};

// Counts an input that got as far as the kernels. The total is printed at the end.
void count_use();

void require(bool promise, const char* name);

// Aborts unless the status is FASTBEV_OK, or one of the refusals with a reason.
bool succeeded(fastbev_status status, std::initializer_list<fastbev_status> refusals);

// Lets AddressSanitizer see that all these bytes can be read.
void touch(const void* data, size_t size);

}  // namespace fuzz
