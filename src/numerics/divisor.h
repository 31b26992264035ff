#pragma once

#include "numerics/common.h"

namespace quantern {

/// Division by a multiplication and a shift, for dividends that are not negative.
class Divisor {
 public:
  explicit constexpr Divisor(int divisor) {
    while ((int64_t{1} << (shift_ - 31)) < divisor) ++shift_;
    factor_ = static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift_, divisor));
  }
  [[nodiscard]] constexpr int divide(int dividend) const {
    return static_cast<int>(uint64_t{factor_} * static_cast<uint32_t>(dividend) >> shift_);
  }

 private:
  uint32_t factor_ = 0;
  int shift_ = 31;
};

}  // namespace quantern
