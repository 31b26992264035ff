// The rule that turns a group's largest magnitude into its scale, for every quantizer and backend.
#pragma once

#include "numerics/common.h"

namespace quantern {

inline constexpr float kFp8Max = 448.0F;
inline constexpr float kScaleFloor = 1e-10F;

inline constexpr uint32_t kFloatExponentMask = 0x7F800000;
inline constexpr uint32_t kFloatMantissaMask = 0x007FFFFF;
inline constexpr uint32_t kFloatNanBits = 0x7FFFFFFF;

/// |value| as an integer. These order like the floats, with Inf and then NaN on top, so an integer
/// maximum cannot lose a non-finite value as fmax does.
QUANTERN_HOST_DEVICE uint32_t magnitude_bits(float value) {
  return reinterpret_bits<uint32_t>(value) & (kFloatExponentMask | kFloatMantissaMask);
}

/// The FP8 scale of a group whose largest magnitude_bits is `peak_bits`; NaN if that is not finite.
QUANTERN_HOST_DEVICE float fp8_scale(uint32_t peak_bits, bool power_of_two) {
  if (peak_bits >= kFloatExponentMask) return reinterpret_bits<float>(kFloatNanBits);
  const auto floored = [](float value) { return value > kScaleFloor ? value : kScaleFloor; };
  const float scale = floored(reinterpret_bits<float>(peak_bits)) / kFp8Max;
  if (!power_of_two) return scale;
  const auto bits = reinterpret_bits<uint32_t>(floored(scale));
  return reinterpret_bits<float>((bits + kFloatMantissaMask) & kFloatExponentMask);
}

}  // namespace quantern
