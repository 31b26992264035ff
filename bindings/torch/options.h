// Options share one integer, since every argument adds to the cost of an eager call.
// python/quantern/_flags.py mirrors these numbers.
#pragma once

#include <cstdint>

#include "tensors.h"

namespace quantern::binding {

enum Flag : int64_t {
  kPowerOfTwoScales = 1 << 0,
  kBatchInvariant = 1 << 1,
  kEarlyWeights = 1 << 2,
  kEarlySuccessor = 1 << 3,
  kFloat16Output = 1 << 4,
  kFloat32Output = 1 << 5,
  kFp8Codes = 1 << 6,
  kInt8Codes = 1 << 7,
  kZeroPoints = 1 << 8,
  kStaticScales = 1 << 9,
  kColumnMajorScales = 1 << 10,
  kPaddedScales = 1 << 11,
  kPackedScales = 1 << 12,
  kRmsNorm = 1 << 13,
  kUnitOffset = 1 << 14,
  kSiluMul = 1 << 15,
  kGeluMul = 1 << 16,
  kGeluTanhMul = 1 << 17,
  kHadamard = 1 << 18,
  kKeepValues = 1 << 19,
  kRoundOnce = 1 << 20,
  kSigmoid = 1 << 21,
  kRenormalize = 1 << 22,
  kMasked = 1 << 23,
  kCausal = 1 << 24,
  kTransposedWeight = 1 << 25,
};

/// Whether any of `wanted` is set.
inline bool has(int64_t flags, int64_t wanted) { return (flags & wanted) != 0; }

inline DType output_dtype(int64_t flags) {
  if (has(flags, kFloat32Output)) return DType::kFloat32;
  return has(flags, kFloat16Output) ? DType::kFloat16 : DType::kBFloat16;
}

inline Launch launch_of(const DeviceScope& scope, int64_t flags) {
  return {scope.stream(), {has(flags, kEarlyWeights), has(flags, kEarlySuccessor)}};
}

}  // namespace quantern::binding
