// What host and device code both need.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define QUANTERN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define QUANTERN_HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define QUANTERN_UNROLL _Pragma("unroll")
#define QUANTERN_NO_UNROLL _Pragma("unroll 1")
#else
#define QUANTERN_NO_UNROLL
#define QUANTERN_UNROLL
#endif

namespace quantern {

/// The side of a weight's scale block, and the K step of every GEMM.
inline constexpr int kBlock = 128;
inline constexpr int kWarpSize = 32;

template <class T>
QUANTERN_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
QUANTERN_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class To, class From>
QUANTERN_HOST_DEVICE To reinterpret_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

/// Has device code compute `value` here and keep it. Left alone, the compiler moves the arithmetic
/// to where it is used, which may be an inner loop or the latency-bound code after a wait.
template <class T>
QUANTERN_HOST_DEVICE T pinned(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

}  // namespace quantern
