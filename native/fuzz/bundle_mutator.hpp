#pragma once

#include <cstddef>
#include <cstdint>

namespace fuzz {

// Tells the mutator of a bundle that worked. It mostly starts from such ones, since a corpus soon
// fills with bundles that are each refused in their own way.
void note_working(const uint8_t* data, size_t size);

}  // namespace fuzz
