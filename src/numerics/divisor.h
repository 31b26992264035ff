#pragma once

#include <bit>

#include "numerics/common.h"

namespace quantern {

/// Division by a multiplication and a shift, for dividends that are not negative.
class Divisor {
 public:
  explicit constexpr Divisor(int divisor)
      : shift_(31 + std::bit_width<unsigned>(divisor - 1)),
        factor_(static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift_, divisor))) {}
  [[nodiscard]] constexpr int divide(int dividend) const {
    return static_cast<int>(uint64_t{factor_} * static_cast<uint32_t>(dividend) >> shift_);
  }

 private:
  int shift_;
  uint32_t factor_;
};

}  // namespace quantern
