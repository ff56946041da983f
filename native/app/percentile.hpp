#pragma once

#include <cstddef>
#include <vector>

namespace fastbev::app {

// By nearest rank, so it is a value that occurred.
inline double percentile(const std::vector<double>& sorted, size_t per_mille) {
  return sorted[(sorted.size() * per_mille + 999) / 1000 - 1];
}

}  // namespace fastbev::app
