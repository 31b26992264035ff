// Adds up the parts of a prefill tile, and rounds each warp's rows into its staging.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "device/convert.cuh"
#include "device/gemm/mma.cuh"
#include "device/gemm/ring.cuh"
#include "device/gemm/staging.cuh"
#include "ptx/instructions.cuh"

namespace quantern {

template <int kVariant, class Sum>
class PrefillEpilogue {
  static constexpr PrefillTile kTile = kPrefillTiles[kVariant];
  static constexpr PrefillLayout kLayout{kTile};  ///< What this uses is the same for all kinds.

 public:
  using Totals = Fragment<kTile.channels>;

  __device__ PrefillEpilogue(const GemmOutput& out, const OutputMap& map, int warp)
      : out_(out), warp_(warp), staging_(out, map, constant<kLayout.staging>, warp) {}

  /// Each math warp calls this before any CTA of the cluster can reach `reduce`.
  __device__ void open_inbox() const {
    if (!cute::elect_one_sync()) return;
    Barrier::init(shared_at<uint64_t>(inbox_barrier()), 1);
    cutlass::arch::fence_barrier_init();
  }

  /// Adds up the parts of K: between warpgroups, then between CTAs. Each warp's rows have one
  /// owner, which gets true. The sums pass through the ring, so a CTA that needs this has only one
  /// tile.
  __device__ bool reduce(Totals& totals, int splits, Divisor by_splits) const {
    constexpr bool kBetweenWarpgroups = kTile.k_groups() > 1;
    if (splits > 1) cute::cluster_arrive_relaxed();
    if constexpr (kBetweenWarpgroups) {
      const SharedAddress slot = shared_address(warp_ % 4 * kTotalBytes + 16 * lane_index());
      sync_math_warps();
      if (warp_ >= 4) {
        for_each_quad(totals, slot,
                      [](float4 quad, SharedAddress at) { *shared_at<float4>(at) = quad; });
      }
      sync_math_warps();
      if (warp_ >= 4) return false;
      add(totals, slot);
    }
    if (splits == 1) return true;

    const int rank = blockIdx.x;
    const int inbox = by_splits.divide(warp_);
    const int owner = warp_ - inbox * splits;
    const int first_slot = (kBetweenWarpgroups ? 4 : 0) + inbox * (splits - 1);
    SharedAddress slot = shared_address(first_slot * kTotalBytes + 16 * lane_index());
    cute::cluster_wait();
    if (rank != owner) {
      const SharedAddress barrier = cute::set_block_rank(inbox_barrier(), owner);
      for_each_quad(totals,
                    cute::set_block_rank(slot + (rank - (rank > owner)) * kTotalBytes, owner),
                    [&](float4 quad, SharedAddress at) { push_to_cluster(at, quad, barrier); });
      return false;
    }
    auto* barrier = shared_at<uint64_t>(inbox_barrier());
    if (lane_index() == 0) Barrier::arrive_and_expect_tx(barrier, (splits - 1) * kTotalBytes);
    Barrier::wait(barrier, 0);
#pragma unroll 1
    for (int sender = 1; sender < splits; ++sender, slot += kTotalBytes) add(totals, slot);
    return true;
  }

  template <bool kMayBeWide>
  __device__ void store(Totals& totals, TileOrigin tile) const {
    if (out_.bias.data != nullptr) add_bias(totals, tile.channel);
    if (kMayBeWide && out_.wide) return store_wide(totals, tile);
#pragma unroll
    for (int first = 0; first < kChannels; first += kRoundColumns) {
      staging_.reclaim();
      if (out_.dtype == DType::kFloat16) {
        stage(totals, first, DType::kFloat16);
      } else {
        stage(totals, first, DType::kBFloat16);
      }
      staging_.send({tile.token + warp_ * kWarpRows, tile.channel + first});
    }
  }

 private:
  static constexpr int kChannels = kTile.channels;
  static constexpr int kRoundColumns = kChannels / kTile.store_rounds;
  static constexpr int kBoxColumns = kTile.store_columns();
  static constexpr int kTotalBytes = kTile.warp_total_bytes();

  __device__ SharedAddress inbox_barrier() const {
    return shared_address(constant<kLayout.inbox_barriers> + 8 * warp_);
  }

  __device__ static void sync_math_warps() {
    cutlass::arch::NamedBarrier::sync(kPrefillMathWarps * kWarpSize, 0);
  }

  /// Visits a lane's totals, four at a time, with their addresses in a slot.
  template <class Visit>
  __device__ static void for_each_quad(Totals& totals, SharedAddress slot, Visit visit) {
#pragma unroll
    for (int octet = 0; octet < Totals::kOctets; ++octet) {
      const float* values = &totals.at(octet, 0, 0);
      visit(float4{values[0], values[1], values[2], values[3]}, slot + octet * 16 * kWarpSize);
    }
  }

  __device__ static void add(Totals& totals, SharedAddress slot) {
#pragma unroll
    for (int octet = 0; octet < Totals::kOctets; ++octet) {
      const float4 part = *shared_at<float4>(slot + octet * 16 * kWarpSize);
      add_to<Sum>(totals.at(octet, 0, 0), part.x);
      add_to<Sum>(totals.at(octet, 0, 1), part.y);
      add_to<Sum>(totals.at(octet, 1, 0), part.z);
      add_to<Sum>(totals.at(octet, 1, 1), part.w);
    }
  }

  __device__ void add_bias(Totals& totals, int first_channel) const {
#pragma unroll
    for (int i = 0; i < kChannels / 4; ++i) {
      const int channel = first_channel + fragment_column(i / 2, i % 2);
      const float bias = widen(out_.bias(0, min(max(channel, 0), out_.channels - 1)), out_.dtype);
      totals.at(i / 2, 0, i % 2) += bias;
      totals.at(i / 2, 1, i % 2) += bias;
    }
  }

  __device__ void store_wide(Totals& totals, TileOrigin tile) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = tile.token + warp_ / 4 * kMmaRows + fragment_row(half);
      const int first = tile.channel + fragment_column(0, 0);
      const int left = token < out_.tokens ? out_.channels - first : 0;
      float* const target = &out_.wide_value(token, first);
#pragma unroll
      for (int i = 0; i < kChannels / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < left) target[column] = totals.at(i / 2, half, i % 2);
      }
    }
  }

  __device__ void stage(Totals& totals, int first, DType dtype) const {
#pragma unroll
    for (int column = 0; column < kRoundColumns; column += 16) {
      const auto pair = [&](int next, int half) {
        const int octet = (first + column) / 8 + next;
        return narrow_pair(totals.at(octet, half, 0), totals.at(octet, half, 1), dtype);
      };
      const SharedAddress target = staging_.at(lane_index() % kWarpRows, column / kBoxColumns,
                                               column % kBoxColumns + lane_index() / kWarpRows * 8);
      cute::SM90_U32x4_STSM_N::copy(pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1),
                                    *shared_at<cute::uint128_t>(target));
    }
  }

  const GemmOutput& out_;
  int warp_;
  OutputStaging<kWarpRows, kBoxColumns, kRoundColumns / kBoxColumns> staging_;
};

}  // namespace quantern
