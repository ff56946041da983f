#include "core/workspace.hpp"

#include "core/location.hpp"

namespace fastbev::detail {

void Workspace::commit() const {
  if (size_ == 0) return;
  FASTBEV_REQUIRE(given_ != nullptr, "the workspace is null, and this call needs one");
  const size_t needed = size_ + kAlignment, size = given_->data != nullptr ? given_->size : 0;
  if (size < needed) {
    given_->size = needed;
    fail(FASTBEV_SHORT_WORKSPACE, "the workspace has %zu bytes, and this call needs %zu", size,
         needed);
  }
  const Location location = locate(given_->data);
  FASTBEV_REQUIRE(location.anywhere || location.device == device_,
                  "the workspace is not on the tensors' device");
}

}  // namespace fastbev::detail
