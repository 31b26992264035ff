// Block-FP8 operands for the prefill kernel. Each stage of the ring has its own scales.
#pragma once

#include "device/gemm/direct/prefill.cuh"

namespace quantern {

template <int kVariant>
class BlockFp8Mainloop {
 public:
  static constexpr PrefillTile kTile = kPrefillTiles[kVariant];
  static constexpr int kTokens = kTile.tokens;
  static constexpr int kChannels = kTile.channels;
  static constexpr int kRun = kTile.scale_run();
  static constexpr int kRuns = kChannels / kRun;

  __device__ explicit BlockFp8Mainloop(int first_row)
      : token_scale_start_(pinned(4 * (first_row + fragment_row(0)))) {}

  __device__ void multiply(Fragment<kChannels>& totals, PrefillStages& stages,
                           int blocks_left) const {
    Ring& ring = stages.ring;
    Fragment<kColumns> sums;
    ring.wait_full();
#pragma unroll 1
    do {
      const Ring stage = ring;
      const auto [tokens, weights] = stages.operands(stage);
      float row_scales[2];
      float run_scales[kRuns];
#pragma unroll
      for (int first = 0; first < kChannels; first += kColumns) {
        const bool last = first + kColumns == kChannels;
        start_block<Fp8Code>(sums, {tokens, weights.advanced(first * kBlock)}, true);
        if (first == 0) {
          row_scales[0] = *shared_at<float>(stage.scales() + token_scale_start_);
          row_scales[1] = *shared_at<float>(stage.scales() + token_scale_start_ + 4 * 8);
#pragma unroll
          for (int run = 0; run < kRuns; ++run) {
            run_scales[run] = shared_at<float>(stage.scales())[kTokens + run];
          }
        }
        if (last) {
          // Waiting here, in the shadow of the math, lets the next wgmma follow the promotion at
          // once.
          ring.advance();
          if (blocks_left > 1) ring.wait_full();
        }
        finish_block(sums);
        if (last) {
          __syncwarp();  // Every lane has read its scales.
          stages.release(stage.empty_barrier());
        }
        promote(totals, first, sums, row_scales,
                [&](int octet, int) { return run_scales[(first + octet * 8) / kRun]; });
      }
    } while (--blocks_left > 0);
  }

 private:
  static constexpr int kColumns = kTile.mma_columns();

  int token_scale_start_;
};

template <int kVariant>
class BlockFp8Prefill {
 public:
  using Work = PrefillWork<kVariant, WeightKind::kBlockFp8, BlockFp8Scales>;
  using Sum = float;
  static constexpr bool kMayBeWide = false;
  static constexpr int kScaleArrivals = 2 * kWarpSize;

  __device__ static void initialize(int /*warp*/, int /*warps*/) {}

  __device__ static void load_scales(const Work& work, int loader) {
    const BlockFp8Scales& scales = work.params.scales;
    if (loader == 0) {
      stream_scales<kRuns, false>(work, scales.weights, 4 * kTokens, [&](TileOrigin tile, int run) {
        return unsigned(work.params.n_offset + tile.channel + run * kRun) / kBlock;
      });
    } else {
      stream_scales<kTokens, true>(work, scales.tokens, 0,
                                   [](TileOrigin tile, int token) { return tile.token + token; });
    }
  }

  __device__ BlockFp8Prefill(const Work& /*work*/, int first_row) : mainloop_(first_row) {}

  __device__ void multiply(Fragment<Work::kChannels>& totals, PrefillStages& stages, int blocks,
                           int /*tile*/) const {
    mainloop_.multiply(totals, stages, blocks);
  }

  __device__ void finish(Fragment<Work::kChannels>& /*totals*/) const {}

 private:
  using Mainloop = BlockFp8Mainloop<kVariant>;
  static constexpr int kTokens = Mainloop::kTokens;
  static constexpr int kRun = Mainloop::kRun;
  static constexpr int kRuns = Mainloop::kRuns;

  /// Copies kCount scales for each block, the i-th from row `row_of(origin, i)` of `scales`.
  template <int kCount, bool kIsInput, class RowOf>
  __device__ static void stream_scales(const Work& work, const BlockScales& scales,
                                       int stage_offset, RowOf row_of) {
    constexpr int kPerLane = ceil_div(kCount, kWarpSize);
    const int target = pinned(stage_offset + 4 * lane_index());
    const bool copies = lane_index() < kCount;
    Ring ring = work.make_ring();
    for_each_tile(work.params.schedule, [&](int tile) {
      const float* sources[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int row = row_of(work.origin(tile), i * kWarpSize + lane_index());
        sources[i] = pinned(&scales.values(min(row, scales.rows - 1), work.first_block));
      }
      if constexpr (kIsInput) await_inputs();
      work.fill(ring, [&](int) {
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          if (copies) load_scale(sources[i], ring.scales() + target + 4 * kWarpSize * i);
          sources[i] += scales.values.column_stride;
        }
        cutlass::arch::cpasync_barrier_arrive_noinc(ring.full_barrier());
      });
    });
    cute::cp_async_wait<0>();
  }

  Mainloop mainloop_;
};

}  // namespace quantern
