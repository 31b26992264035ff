// The tensor cores: 128 bytes of K from shared memory, or a part of that from registers.
#pragma once

#include <utility>

#include <cuda_fp16.h>
#include <cute/arch/mma_sm90.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "device/gemm/fragment.cuh"
#include "device/thread.cuh"
#include "gemm/tiling.h"

namespace quantern {

/// The wgmma instructions that make up 128 bytes of K.
inline constexpr int kMmaSteps = 4;

/// The row, within its warpgroup's 64, of a thread's `half` of a Fragment.
__device__ __forceinline__ int fragment_row(int half) {
  return threadIdx.x % kWarpgroupSize / kWarpSize * kWarpRows + half * 8 + lane_index() / 4;
}

/// Rows of one K block in shared memory, as wgmma's matrix descriptor.
class SharedOperand {
 public:
  SharedOperand() = default;

  /// 128-byte rows as TMA swizzles them, starting at a multiple of 8 rows. Each 8 are `octet_bytes`
  /// from the last.
  __device__ static SharedOperand swizzled(SharedAddress start, int octet_bytes = 8 * kBlock) {
    return {start, 16, octet_bytes / 16 | kSwizzle128, 32};
  }

  /// Likewise, but K runs down the rows, and 64 more 16-bit columns lie `part_bytes` further on.
  __device__ static SharedOperand transposed(SharedAddress start, int part_bytes, int octet_bytes) {
    return {start, part_bytes, octet_bytes / 16 | kSwizzle128, 2 * octet_bytes};
  }

  /// 8 planes of 16-byte rows, starting at any row.
  __device__ static SharedOperand planar(SharedAddress start, int plane_bytes) {
    return {start, plane_bytes, 8, 2 * plane_bytes};
  }

  __device__ SharedOperand advanced(int bytes) const {
    SharedOperand moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }

  __device__ uint64_t descriptor(int step) const {
    return (uint64_t{high_} << 32 | low_) + (step * step_bytes_ >> 4);
  }

 private:
  static constexpr uint32_t kSwizzle128 = 1U << 30;

  __device__ SharedOperand(SharedAddress start, int leading_bytes, uint32_t high, int step_bytes)
      : low_((start & 0x3FFFF) >> 4 | leading_bytes >> 4 << 16),
        high_(high),
        step_bytes_(step_bytes) {}

  uint32_t low_;
  uint32_t high_;
  int step_bytes_;
};

/// The two sides of a wgmma.
struct SharedOperands {
  SharedOperand rows;
  SharedOperand columns;
};

using Fp8Code = cute::float_e4m3_t;

/// Past a mainloop, sums of either type travel as the bits of floats.
template <class Sum>
__device__ __forceinline__ void add_to(float& total, float term) {
  total = reinterpret_bits<float>(reinterpret_bits<Sum>(total) + reinterpret_bits<Sum>(term));
}

/// The type by which CuTe knows a 16-bit element.
template <class T>
using MmaValue = std::conditional_t<std::is_same_v<T, __half>, cute::half_t, cute::bfloat16_t>;

/// Issues one instruction, with its `operands` in front of the sums.
template <class Mma, int kColumns, class T, class... Operands>
__device__ __forceinline__ void issue(Fragment<kColumns, T>& sums, bool restarts,
                                      const Operands&... operands) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    Mma::fma(operands..., sums.values[kIndex]...,
             restarts ? cute::GMMA::ScaleOut::Zero : cute::GMMA::ScaleOut::One);
  }(std::make_index_sequence<kColumns / 2>{});
}

template <class Code, auto kColumnsMajor = cute::GMMA::Major::K, int kColumns, class T>
__device__ __forceinline__ void issue_mma(Fragment<kColumns, T>& sums, SharedOperands operands,
                                          int step, bool restarts) {
  using Shape = cute::Shape<cute::_64, cute::Int<kColumns>, cute::Int<32 / sizeof(Code)>>;
  using Mma = decltype(cute::GMMA::ss_op_selector<Code, Code, SumOf<Code>, Shape,
                                                  cute::GMMA::Major::K, kColumnsMajor>());
  issue<Mma>(sums, restarts, operands.rows.descriptor(step), operands.columns.descriptor(step));
}

/// Starts sums += rows · columnsᵀ over one K block, from zero if it `restarts`.
template <class Code, int kColumns, class T>
__device__ __forceinline__ void start_block(Fragment<kColumns, T>& sums, SharedOperands operands,
                                            bool restarts) {
  for (T& value : sums.values) cute::warpgroup_fence_operand(value);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kMmaSteps; ++step) {
    issue_mma<Code>(sums, operands, step, restarts && step == 0);
  }
  cute::warpgroup_commit_batch();
}

/// A thread's share of 64 rows of 16-bit values, for kSteps instructions. Register i of a step has
/// two columns of row i % 2.
template <int kSteps>
struct RegisterOperand {
  uint32_t steps[kSteps][4];
};

template <class T, int kColumns>
__device__ __forceinline__ void issue_mma(Fragment<kColumns>& totals, const uint32_t (&rows)[4],
                                          uint64_t columns, bool restarts) {
  using Shape = cute::Shape<cute::_64, cute::Int<kColumns>, cute::_16>;
  using Mma = decltype(cute::GMMA::rs_op_selector<MmaValue<T>, MmaValue<T>, float, Shape>());
  issue<Mma>(totals, restarts, rows[0], rows[1], rows[2], rows[3], columns);
}

/// Starts totals += rows · columnsᵀ, from zero if it `restarts`. `rows` is read until that has
/// finished.
template <class T, int kColumns, int kSteps>
__device__ __forceinline__ void start_steps(Fragment<kColumns>& totals,
                                            RegisterOperand<kSteps>& rows, SharedOperand columns,
                                            int first_step, bool restarts) {
  for (auto& step : rows.steps) {
    for (uint32_t& pair : step) cute::warpgroup_fence_operand(pair);
  }
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    issue_mma<T>(totals, rows.steps[step], columns.descriptor(first_step + step),
                 restarts && step == 0);
  }
  cute::warpgroup_commit_batch();
}

/// Waits for `sums`, after which kLater more blocks were started.
template <int kLater = 0, int kColumns, class T>
__device__ __forceinline__ void finish_block(Fragment<kColumns, T>& sums) {
  cute::warpgroup_wait<kLater>();
  for (T& value : sums.values) cute::warpgroup_fence_operand(value);
}

}  // namespace quantern
