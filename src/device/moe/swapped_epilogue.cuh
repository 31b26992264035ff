// Turns an item's totals into rows of the output, through shared memory.
//
// The down GEMM may also combine. The CTAs count their items of each tile of channels, and the one
// that completes the count sums the pairs. It does so in the order of their slots, whichever it is.
#pragma once

#include <cuda/atomic>
#include <cute/arch/copy_sm90.hpp>

#include "device/gated.cuh"
#include "device/gemm/mma.cuh"
#include "device/moe/combine.cuh"
#include "device/moe/items.cuh"
#include "moe/plan.h"

namespace quantern {

/// All math threads use one together.
template <class T, int kColumns>
class SwappedEpilogue {
 public:
  __device__ SwappedEpilogue(const ExpertGemm& gemm, const TileTable& table,
                             const ItemSchedule& schedule, const SwappedLayout& layout, int warp)
      : gemm_(gemm), table_(table), schedule_(schedule), layout_(layout), warp_(warp) {}

  __device__ void clear_arrivals() const {
    if (gemm_.arrivals != nullptr && gemm_.weights.gated() && blockIdx.y == 0)
      gemm_.arrivals[threadIdx.x] = 0;
  }

  __device__ void run(Fragment<kColumns>& totals, const Item& item) const {
    sync();  // The previous item has left the staging.
    const SharedAddress target = staged(lane_index() % 8, 2 * warp_ + lane_index() / 8 % 2);
#pragma unroll
    for (int octet = 0; octet < Fragment<kColumns>::kOctets; ++octet) {
      const auto pair = [&](int half) {
        return narrow_pair(totals.at(octet, half, 0), totals.at(octet, half, 1), kDTypeOf<T>);
      };
      cute::SM90_U16x4_STSM_T::copy(
          pair(0), pair(1),
          *shared_at<cute::uint128_t>(target + octet * 8 * SwappedLayout::kStagingPitch));
    }
    sync();
    store(item);
  }

  /// After the CTA's last item. A thread counts for each tile of channels in its run.
  __device__ void combine() const {
    const unsigned tiles = *table_.count;
    const ItemSchedule::Run run = schedule_.own_run(tiles);
    if (run.count == 0) return;
    const int first = run.first / tiles;
    const int count = (run.first + run.count - 1) / tiles - first + 1;
    const unsigned start = (first + threadIdx.x) * tiles;
    const int items = min(start + tiles, run.first + run.count) - max(start, run.first);
    bool* const completes = shared_at<bool>(staged(0, 0));
    sync();
    if (threadIdx.x < count) {
      const cuda::atomic_ref<int, cuda::thread_scope_device> arrivals(
          gemm_.arrivals[first + threadIdx.x]);
      completes[threadIdx.x] =
          arrivals.fetch_add(items, cuda::memory_order_acq_rel) + items == tiles;
    }
    sync();
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      if (completes[i]) combine_channels(first + i);
    }
  }

 private:
  static constexpr int kThreads = kExpertMathWarps * kWarpSize;
  static_assert(kThreads == kMaxCombinedTiles);
  static constexpr int kHalfVectors = kMmaRows / kVector;
  static constexpr int kRowThreads = 2 * kHalfVectors;

  __device__ static void sync() { cutlass::arch::NamedBarrier::sync(kThreads, 0); }

  __device__ SharedAddress staged(int token, int vector) const {
    return shared_address(layout_.staging + token * SwappedLayout::kStagingPitch + 16 * vector);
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

  __device__ void combine_channels(int channel_tile) const {
    const int column = own_column(channel_tile);
    if (column < 0) return;
    const auto* const pair_experts = shared_at<int16_t>(shared_address(layout_.pair_experts));
#pragma unroll 1
    for (int token = threadIdx.x / kRowThreads; token < gemm_.combination.tokens;
         token += kThreads / kRowThreads) {
      combine_vector<T>(gemm_.combination, gemm_.routing.slots, token, column,
                        [&](auto& experts, int pair, int end) {
                          for (int& expert : experts)
                            expert = pair < end ? pair_experts[pair++] : kNoExpert;
                        });
    }
  }

  const ExpertGemm& gemm_;
  const TileTable& table_;
  const ItemSchedule& schedule_;
  const SwappedLayout& layout_;
  int warp_;
};

}  // namespace quantern
