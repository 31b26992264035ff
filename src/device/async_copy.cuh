// Copies to shared memory by cp.async.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "device/thread.cuh"

namespace quantern {

/// Starts copying the first `bytes` of 16, and zeros for the rest.
__device__ __forceinline__ void copy_bytes(SharedAddress target, const uint8_t* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

/// Waits until at most `pending` of the thread's groups of copies are left.
template <int kMost>
__device__ __forceinline__ void await_copies(int pending) {
  if constexpr (kMost > 0) {
    if (pending < kMost) return await_copies<kMost - 1>(pending);
  }
  cute::cp_async_wait<kMost>();
}

/// Starts copying 16 bytes, or zeros unless they exist.
__device__ __forceinline__ void copy_chunk(SharedAddress target, const uint8_t* source,
                                           bool exists) {
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*reinterpret_cast<const uint4*>(source),
                                                     *shared_at<uint4>(target), exists);
}

/// Starts copying one scale or other 4-byte value, or zero unless `exists`.
template <class T>
__device__ __forceinline__ void load_scale(const T* source, SharedAddress target,
                                           bool exists = true) {
  cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<T>::copy(*source, *shared_at<T>(target), exists);
}

}  // namespace quantern
