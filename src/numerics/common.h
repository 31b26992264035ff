// What host and device code both need.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define QUANTERN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define QUANTERN_HOST_DEVICE inline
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

}  // namespace quantern
