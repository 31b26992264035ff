// The rule that turns a group's extent into its scale, for every quantizer and backend.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "numerics/division.h"

namespace quantern {

inline constexpr float kScaleFloor = 1e-10F;
inline constexpr float kNoCap = std::numeric_limits<float>::max();

inline constexpr uint32_t kFloatExponentMask = 0x7F800000;
inline constexpr uint32_t kFloatMantissaMask = 0x007FFFFF;
inline constexpr uint32_t kFloatNanBits = 0x7FFFFFFF;

enum class CodeFormat { kFp8, kInt8, kInt8WithZeroPoint };

/// |value| as an integer. These order like the floats, with Inf and then NaN on top, so an integer
/// maximum cannot lose a non-finite value as fmax does.
QUANTERN_HOST_DEVICE uint32_t magnitude_bits(float value) {
  return reinterpret_bits<uint32_t>(value) & (kFloatExponentMask | kFloatMantissaMask);
}

/// For a tensor's scale, where one NaN must not spoil every row.
QUANTERN_HOST_DEVICE uint32_t finite_magnitude_bits(float value) {
  return magnitude_bits(value) < kFloatExponentMask ? magnitude_bits(value) : 0;
}

/// How far a group's values reach from zero, as magnitude_bits. Without a zero point only the peak
/// matters, which is `above`.
struct alignas(8) Extent {
  uint32_t above = 0;
  uint32_t below = 0;

  QUANTERN_HOST_DEVICE void include(float value) {
    above = std::max(above, value < 0 ? 0 : magnitude_bits(value));
    below = std::max(below, value < 0 ? magnitude_bits(value) : 0);
  }
};

/// A group's scale, as the division by it, and its zero point.
struct Coding {
  Division by_scale;
  int32_t zero_point = 0;
};

/// The scale is NaN if the extent is not finite.
QUANTERN_HOST_DEVICE Coding coding_of(Extent extent, CodeFormat format, bool power_of_two,
                                      float cap = kNoCap) {
  const bool shifted = format == CodeFormat::kInt8WithZeroPoint;
  const auto below = reinterpret_bits<float>(extent.below);
  const auto above = reinterpret_bits<float>(extent.above);
  const float span = shifted ? above + below : above;
  const float steps = format == CodeFormat::kFp8 ? 448.0F : shifted ? 255.0F : 127.0F;
  float scale = Division::by_constant(steps)(fmaxf(fminf(span, cap), kScaleFloor));
  if (power_of_two) {
    const auto bits = reinterpret_bits<uint32_t>(fmaxf(scale, kScaleFloor));
    scale = reinterpret_bits<float>((bits + kFloatMantissaMask) & kFloatExponentMask);
  }
  const bool finite = span <= kNoCap;
  const Division by_scale(finite ? scale : reinterpret_bits<float>(kFloatNanBits));
  return {by_scale, shifted && finite ? static_cast<int32_t>(rintf(by_scale(below) - 128)) : 0};
}

/// Rounds to nearest even and saturates. NaN becomes the zero point.
QUANTERN_HOST_DEVICE uint8_t int8_code(float quotient, int32_t zero_point) {
  const double code =
      (std::isnan(quotient) ? 0 : rintf(quotient)) + static_cast<double>(zero_point);
  return static_cast<uint8_t>(static_cast<int>(fmin(fmax(code, -128.0), 127.0)));
}

}  // namespace quantern
