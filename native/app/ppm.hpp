// Numbered PPM files.
#pragma once

#include "fastbev_stages.h"
#include "text.hpp"

namespace fastbev::app {

// The pattern with the number in place of its %d or %06d; nothing if it has neither.
std::optional<std::string> numbered(const std::string& pattern, int64_t number);

// False if there is no such file. Throws unless it is a binary PPM of the image's size.
bool read_ppm(const std::string& path, const fastbev_image& image, uint8_t* pixels);

}  // namespace fastbev::app
