// Turns an item's totals into rows of the output, through shared memory.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "device/gated.cuh"
#include "device/gemm/mma.cuh"
#include "device/moe/items.cuh"
#include "device/moe/swapped_role.cuh"

namespace quantern {

/// All math threads use one together.
template <class T, int kColumns>
class SwappedEpilogue {
 public:
  __device__ SwappedEpilogue(const ExpertGemm& gemm, const TileTable& table,
                             const ItemSchedule& schedule, const SwappedLayout& layout,
                             const SwappedRole<kColumns>& role)
      : gemm_(gemm), table_(table), schedule_(schedule), layout_(layout), role_(role) {}

  __device__ void run(Fragment<kColumns>& totals, const Item& item) const {
    float* const partial =
        shared_at<float>(shared_address(layout_.partial_totals)) + threadIdx.x % kWarpgroupSize;
    if (role_.k_group > 0) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) partial[i * kWarpgroupSize] = totals.values[i];
    }
    sync();  // Those have arrived, and the previous item has left the staging.
    if (role_.k_group == 0) {
      if (role_.k_groups > 1) {
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i) totals.values[i] += partial[i * kWarpgroupSize];
      }
      stage(totals);
    }
    sync();
    store(item);
  }

 private:
  static constexpr int kThreads = kExpertMathWarps * kWarpSize;
  static constexpr int kHalfVectors = kMmaRows / kVector;
  static constexpr int kRowThreads = 2 * kHalfVectors;

  __device__ static void sync() { cutlass::arch::NamedBarrier::sync(kThreads, 0); }

  __device__ SharedAddress staged(int token, int vector) const {
    return shared_address(layout_.staging + token * SwappedLayout::kStagingPitch + 16 * vector);
  }

  __device__ void stage(Fragment<kColumns>& totals) const {
    const SharedAddress target =
        staged(lane_index() % 8, role_.which_half * kHalfVectors + unsigned(role_.row) / kVector +
                                     lane_index() / 8 % 2);
#pragma unroll
    for (int octet = 0; octet < Fragment<kColumns>::kOctets; ++octet) {
      const auto pair = [&](int half) {
        return narrow_pair(totals.at(octet, half, 0), totals.at(octet, half, 1), kDTypeOf<T>);
      };
      cute::SM90_U16x4_STSM_T::copy(
          pair(0), pair(1),
          *shared_at<cute::uint128_t>(target + octet * 8 * SwappedLayout::kStagingPitch));
    }
  }

  /// The output column of the thread's vector in any row, or -1 if it has none.
  __device__ int own_column(int channel_tile) const {
    const int which_half = threadIdx.x / kHalfVectors % 2;
    const int in_half = threadIdx.x % kHalfVectors * kVector;
    const int column = schedule_.channel_of(channel_tile, which_half) + in_half;
    const bool exists = schedule_.part_of(which_half) == 0 && in_half < schedule_.half &&
                        column < gemm_.weights.outputs();
    return exists ? column : -1;
  }

  __device__ void store(const Item& item) const {
    const int column = own_column(item.channel_tile);
    if (column < 0) return;
#pragma unroll 2
    for (int token = threadIdx.x / kRowThreads; token < item.tile.count;
         token += kThreads / kRowThreads) {
      const auto vector_at = [&](int offset) {
        return reinterpret_bits<Vector<T>>(
            *shared_at<uint4>(staged(token, threadIdx.x % kRowThreads + offset)));
      };
      Vector<T> values = vector_at(0);
      if (gemm_.weights.gated()) values = swiglu(values, vector_at(kHalfVectors));
      __stwb(
          reinterpret_cast<uint4*>(&gemm_.out(table_.order[item.tile.first + token], 2 * column)),
          reinterpret_bits<uint4>(values));
    }
  }

  const ExpertGemm& gemm_;
  const TileTable& table_;
  const ItemSchedule& schedule_;
  const SwappedLayout& layout_;
  const SwappedRole<kColumns>& role_;
};

}  // namespace quantern
