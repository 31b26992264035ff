// A thread's place in its CTA, and its view of shared memory.
#pragma once

#include <cstdint>

#include "numerics/common.h"

namespace quantern {

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

/// Tells the compiler that all lanes of the warp have the same value. Control flow and addresses
/// that follow from it then take the uniform registers, as wgmma's and TMA's operands must.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(~0U, value, 0);
}

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / kWarpSize); }

__device__ __forceinline__ int log2_of(int power_of_two) { return __popc(power_of_two - 1); }

/// Whole warps call this together. Each lane gets the reduction over those whose index differs from
/// its own only in the bits from `low` to below `high`, both powers of two.
template <class T, class Reduce>
__device__ __forceinline__ T over_lanes(T value, int low, int high, Reduce reduce) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= low && distance < high)
      value = reduce(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

inline constexpr auto kLarger = [](float first, float second) { return fmaxf(first, second); };

/// A member of a host constant, as a value that device code may use.
template <int kValue>
inline constexpr int constant = kValue;

/// Shared memory is addressed by 32-bit integers, which loops carry in one register.
using SharedAddress = uint32_t;

__device__ __forceinline__ uint8_t* shared_base() {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  return shared_memory;
}

__device__ __forceinline__ SharedAddress shared_address(int offset) {
  return __cvta_generic_to_shared(shared_base()) + offset;
}

/// The two bases cancel. __cvta_shared_to_generic of a loop's variable can hang nvcc 13.0.
template <class T = uint8_t>
__device__ __forceinline__ T* shared_at(SharedAddress address) {
  return reinterpret_cast<T*>(shared_base() + int(address - shared_address(0)));
}

/// Where TMA's swizzle puts a byte of a box whose rows are 32, 64 or 128 bytes. With 16, it stays.
__device__ __forceinline__ int swizzled(int offset, int row_bytes) {
  return offset ^ (offset >> 3 & (row_bytes - 16));
}

}  // namespace quantern
