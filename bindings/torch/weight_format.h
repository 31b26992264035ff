// A format is four integers: channels, width, group size, and a kind that holds the WeightCode in
// bits 0 and 1, the DType of the scales in bits 2 and 3, and whether there are zero points in
// bit 4.
#pragma once

#include <stdexcept>
#include <string>

#include "quantern/weight_only.h"

namespace quantern::binding {

inline WeightFormat format_of(int64_t channels, int64_t width, int64_t group_size, int64_t kind) {
  if (kind < 0 || kind >= 32 || kind % 4 > static_cast<int>(WeightCode::kFp8)) {
    throw std::runtime_error("kind is " + std::to_string(kind) + ", which is not that of a weight");
  }
  return {static_cast<WeightCode>(kind % 4), channels,  width, group_size,
          static_cast<DType>(kind / 4 % 4),  kind >= 16};
}

}  // namespace quantern::binding
