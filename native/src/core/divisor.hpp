// Division by a number that is fixed for a whole kernel, as one multiplication.
#pragma once

#include "core/portable.hpp"

namespace fastbev::detail {

class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int32_t value)
      : value_(greater(value, 1)),
        shift_(31 + bits_for(value_)),
        factor_(uint32_t(ceil_div(int64_t{1} << shift_, value_))) {}

  // Takes the remainder off a number below 2^31, and leaves the quotient.
  FASTBEV_INLINE int32_t take(uint32_t& number) const {
    const auto quotient = uint32_t(uint64_t{number} * factor_ >> shift_);
    const auto remainder = int32_t(number - quotient * value_);
    number = quotient;
    return remainder;
  }

 private:
  int32_t value_, shift_;
  uint32_t factor_;
};

}  // namespace fastbev::detail
