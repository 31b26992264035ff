// The few instructions that CuTe does not wrap.
#pragma once

#include <cstdint>

#include "quantern/tensor.h"

namespace quantern {

/// Harmless at any time, even on data that another kernel is writing, since L2 is coherent.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Copies to shared memory without a tensor map, and counts the bytes on a barrier.
__device__ __forceinline__ void bulk_load(uint32_t target, const void* source, int bytes,
                                          uint32_t barrier, uint64_t cache_hint) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier), "l"(cache_hint)
      : "memory");
}

/// Without a branch, so that it may stand between wgmma instructions.
__device__ __forceinline__ void arrive_if(bool arrives, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p mbarrier.arrive.shared::cta.b64 _, [%1]; }" ::"r"(
          int{arrives}),
      "r"(barrier)
      : "memory");
}

/// For inner loops: a pointer made by shared_at costs an addition that this folds into the load.
template <class T>
__device__ __forceinline__ T load_shared(uint32_t address) {
  T value;
  if constexpr (sizeof(T) == 2) {
    asm volatile("ld.shared.b16 %0, [%1];" : "=h"(value) : "r"(address) : "memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  } else {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(address)
                 : "memory");
  }
  return value;
}

/// (word & mask) ^ flips. Given two constants, the compiler would spend an instruction on each.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}

/// __byte_perm, without the mask that it puts on a selector which is not a constant.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

/// Brings the 256 bytes around a word into L2, by loading it. Unlike a prefetch, this can mark them
/// evict-first. The word must go to `consume`.
__device__ __forceinline__ uint32_t touch_256_bytes(const void* address, uint64_t cache_hint) {
  uint32_t word;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::256B.b32 %0, [%1], %2;"
               : "=r"(word)
               : "l"(address), "l"(cache_hint));
  return word;
}

/// A use of `word` that has no effect, but that ptxas cannot remove.
__device__ __forceinline__ void consume(uint32_t word) {
  if (word == ~0U) __nanosleep(0);
}

__device__ __forceinline__ float approximate_reciprocal(float value) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
  return reciprocal;
}

__device__ __forceinline__ float approximate_exp2(float value) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value));
  return power;
}

__device__ __forceinline__ float approximate_log2(float value) {
  float exponent;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(exponent) : "f"(value));
  return exponent;
}

/// The larger magnitude, with either sign, of two floats or of each half of two pairs. Unlike fmax,
/// it keeps a NaN.
template <DType kDType>
__device__ __forceinline__ uint32_t max_magnitude(uint32_t first, uint32_t second) {
#if __CUDA_ARCH__ < 860
#define QUANTERN_MAGNITUDE
  constexpr uint32_t kMagnitudes = kDType == DType::kFloat32 ? 0x7FFFFFFF : 0x7FFF7FFF;
  first &= kMagnitudes;
  second &= kMagnitudes;
#else
#define QUANTERN_MAGNITUDE ".xorsign.abs"
#endif
  if constexpr (kDType == DType::kFloat32) {
    asm("max.NaN" QUANTERN_MAGNITUDE ".f32 %0, %0, %1;" : "+r"(first) : "r"(second));
  } else if constexpr (kDType == DType::kFloat16) {
    asm("max.NaN" QUANTERN_MAGNITUDE ".f16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  } else {
    asm("max.NaN" QUANTERN_MAGNITUDE ".bf16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  }
#undef QUANTERN_MAGNITUDE
  return first;
}

/// Clamps to [-limit, limit], and keeps a NaN.
__device__ __forceinline__ float clamp_magnitude(float value, float limit) {
#if __CUDA_ARCH__ < 860
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(limit) : "f"(fabsf(value)));
  return copysignf(limit, value);
#else
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
#endif
}

/// Saturates two integers to INT8, and shifts them into `word` from below.
__device__ __forceinline__ uint32_t push_int8_pair(uint32_t word, int low, int high) {
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
  return word;
}

/// Transposes an 8x8 matrix of 16-bit values, of which each lane holds two neighbours in a row.
__device__ __forceinline__ uint32_t transpose_8x8(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Writes to the shared memory of a CTA in the cluster, and counts the bytes on a barrier there.
__device__ __forceinline__ void push_to_cluster(uint32_t target, float2 value, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
          target),
      "f"(value.x), "f"(value.y), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void push_to_cluster(uint32_t target, float4 value, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(target),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier)
      : "memory");
}

}  // namespace quantern
