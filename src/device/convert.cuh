// Conversions between FP32 and the narrow formats. The 16-bit format is a run-time value.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "device/architecture.cuh"
#include "numerics/formats.h"
#include "quantern/tensor.h"

namespace quantern {

__device__ __forceinline__ float2 widen_pair(uint32_t pair, DType dtype) {
  if (dtype == DType::kFloat16) return __half22float2(reinterpret_bits<__half2_raw>(pair));
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

__device__ __forceinline__ float widen(uint16_t bits, DType dtype) {
  return widen_pair(bits, dtype).x;
}

__device__ __forceinline__ uint32_t narrow_pair(float low, float high, DType dtype) {
  return dtype == DType::kFloat16
             ? reinterpret_bits<uint32_t>(__half2_raw(__floats2half2_rn(low, high)))
             : reinterpret_bits<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
}

inline constexpr float kFp8Shrinkage = 256;

/// Bytes 1 and 3 as FP16, smaller by kFp8Shrinkage, without FP8 instructions. Only a NaN's
/// magnitude carries into the top of the exponent, where that keeps it one.
__device__ __forceinline__ uint32_t shrunken_odd_codes(uint32_t codes) {
  const uint32_t magnitudes = codes >> 1 & 0x3F803F80;
  return magnitudes | (magnitudes + 0x00800080 & 0x40004000) | (codes & 0x80008000);
}

/// To a pair of FP16, which is exact.
__device__ __forceinline__ uint32_t widen_codes(uint16_t codes) {
  if constexpr (kHasFp8)
    return reinterpret_bits<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
  const auto shrunken =
      reinterpret_bits<__half2_raw>(shrunken_odd_codes(__byte_perm(codes, 0, 0x1404)));
  return reinterpret_bits<uint32_t>(
      __half2_raw(__hmul2(shrunken, __float2half2_rn(kFp8Shrinkage))));
}

/// Four, to two pairs. ptxas reads the upper half in place only if it is split off this way.
__device__ __forceinline__ uint2 widen_word(uint32_t codes) {
  uint16_t low;
  uint16_t high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(codes));
  return {widen_codes(low), widen_codes(high)};
}

__device__ __forceinline__ float widen_fp8(uint8_t code) {
  return widen(widen_codes(code), DType::kFloat16);
}

/// Rounds to nearest even and saturates. NaN becomes 0x7F.
__device__ __forceinline__ uint32_t fp8_pair(float low, float high) {
  if constexpr (kHasFp8) return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  // The toolkit's own fallback goes through doubles.
  return Float8E4M3::encode(low) | Float8E4M3::encode(high) << 8;
}

}  // namespace quantern
