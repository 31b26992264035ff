// Conversions between FP32 and the narrow formats. The 16-bit format is a run-time value.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "numerics/common.h"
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

__device__ __forceinline__ float widen_fp8(uint8_t code) {
  return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
}

/// Rounds to nearest even and saturates. NaN becomes 0x7F.
__device__ __forceinline__ uint32_t fp8_pair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

}  // namespace quantern
