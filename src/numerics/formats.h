// The narrow float formats in portable C++. They round as the GPU's conversions do.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "numerics/scale.h"
#include "quantern/tensor.h"

namespace quantern {

/// Without infinities, the top exponent holds numbers too and conversion saturates.
template <int kExponentBits, int kMantissaBits, bool kHasInfinity>
class NarrowFloat {
 public:
  QUANTERN_HOST_DEVICE static float decode(uint32_t code) {
    const uint32_t magnitude = code & kNan;
    float value = std::bit_cast<float>(magnitude << kDroppedBits) * kRebias;
    if (magnitude > kLargest) value = std::numeric_limits<float>::quiet_NaN();
    if (kHasInfinity && magnitude == kLargest) value = std::numeric_limits<float>::infinity();
    return (code & kSign) != 0 ? -value : value;
  }

  /// Rounds to nearest, ties to even.
  QUANTERN_HOST_DEVICE static uint32_t encode(float value) {
    if (std::isnan(value)) return kNan;
    const uint32_t bits = magnitude_bits(value);
    const int exponent = static_cast<int>(bits >> 23U);
    const uint32_t significand = (bits & kFloatMantissaMask) | (exponent > 0 ? 1U << 23U : 0U);
    const int above_subnormal = std::max(exponent, 1) - (kBiasGap + 1);
    const int dropped = std::min(kDroppedBits + std::max(-above_subnormal, 0), 31);
    const uint32_t odd = (significand >> dropped) & 1U;
    const uint32_t rounded = (significand + (1U << (dropped - 1)) - 1 + odd) >> dropped;
    // The significand's leading one, and any carry out of rounding, add to the exponent field.
    const uint32_t code = rounded + (std::max(above_subnormal, 0) << kMantissaBits);
    return (code < kLargest ? code : kLargest) | (std::signbit(value) ? kSign : 0);
  }

 private:
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr int kBiasGap = 128 - (1 << (kExponentBits - 1));
  static constexpr float kRebias = std::bit_cast<float>((127 + kBiasGap) << 23);
  static constexpr uint32_t kSign = 1U << (kExponentBits + kMantissaBits);
  static constexpr uint32_t kNan = kSign - 1;
  static constexpr uint32_t kLargest = kHasInfinity ? kSign - (1U << kMantissaBits) : kNan - 1;
};

using BFloat16 = NarrowFloat<8, 7, true>;
using Float16 = NarrowFloat<5, 10, true>;
using Float8E4M3 = NarrowFloat<4, 3, false>;

/// Element `index` of FP32, BF16 or FP16 data.
QUANTERN_HOST_DEVICE float read_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  const uint16_t code = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::kFloat16 ? Float16::decode(code) : BFloat16::decode(code);
}

QUANTERN_HOST_DEVICE uint16_t encode_16bit(float value, DType dtype) {
  return dtype == DType::kFloat16 ? Float16::encode(value) : BFloat16::encode(value);
}

QUANTERN_HOST_DEVICE void write_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = encode_16bit(value, dtype);
  }
}

QUANTERN_HOST_DEVICE float round_to(DType dtype, float value) {
  if (dtype == DType::kFloat32) return value;
  const uint16_t code = encode_16bit(value, dtype);
  return read_float(&code, dtype, 0);
}

}  // namespace quantern
