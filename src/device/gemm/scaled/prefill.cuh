// FP8 and INT8 operands with scales by token and channel, and 16-bit ones, for the prefill kernel.
#pragma once

#include "device/gemm/direct/prefill.cuh"
#include "device/gemm/scaled/mainloop.cuh"

namespace quantern {

/// A thread keeps the scales of its two tokens. Those of the tile's channels wait in a ring of one
/// stage, which a loader fills during the tile's math.
template <class Code, int kVariant>
class ScaledPrefill {
 public:
  using Work = PrefillWork<kVariant, kKindOf<Code>, TotalScales>;
  using Sum = SumOf<Code>;
  static constexpr bool kMayBeWide = kKindOf<Code> == WeightKind::k16Bit;
  static constexpr int kScaleArrivals = 0;

  __device__ static void initialize(int warp, int warps) {
    if constexpr (kHasScales) channel_ring().initialize(kWarpSize, kPrefillMathWarps, warp, warps);
  }

  __device__ static void load_scales(const Work& work, int loader) {
    if (!kHasScales || loader != 0) return;
    const TotalScales& scales = work.params.scales;
    Ring ring = channel_ring();
    await_inputs();
    for_each_tile(work.params.schedule, [&](int tile) {
      const int first = work.origin(tile).channel;
      ring.wait_empty();
#pragma unroll 1
      for (int i = lane_index(); i < kChannels; i += kWarpSize) {
        const int channel = min(first + i, work.params.out.channels - 1);
        load_scale(&scales.channels[channel], ring.scales() + 8 * i);
        if (has_zero_points(scales))
          load_scale(&scales.weight_sums[channel], ring.scales() + 8 * i + 4);
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(ring.full_barrier());
      ring.advance();
    });
    cute::cp_async_wait<0>();
  }

  __device__ ScaledPrefill(const Work& work, int first_row) : work_(work), first_row_(first_row) {}

  __device__ void multiply(Fragment<Work::kChannels>& totals, PrefillStages& stages, int blocks,
                           int tile) {
    if constexpr (kHasScales) {
      const int first = work_.origin(tile).token + first_row_;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        tokens_[half] =
            work_.params.scales.token(min(first + fragment_row(half), work_.params.out.tokens - 1));
      }
    }
    sum_blocks<Code>(totals, stages, blocks);
  }

  __device__ void finish(Fragment<Work::kChannels>& totals) {
    if constexpr (kHasScales) {
      channels_.wait_full();
      if (has_zero_points(work_.params.scales)) {
        transform(totals, [](float total, Token token, Channel channel) {
          return centered(__float_as_int(total), token.zero_point, channel.weight_sum);
        });
      } else if constexpr (std::is_integral_v<Sum>) {
        for (float& total : totals.values) total = float(__float_as_int(total));
      }
      transform(totals, [](float total, Token token, Channel channel) {
        return scaled(total, token.scale, channel.scale);
      });
      __syncwarp();  // Every lane has read its scales.
      LocalRelease{}(channels_.empty_barrier());
      channels_.advance();
    }
  }

 private:
  using Token = TotalScales::Token;
  using Channel = TotalScales::Channel;

  static constexpr bool kHasScales = !kMayBeWide;
  static constexpr int kChannels = Work::kChannels;

  __device__ static Ring channel_ring() {
    constexpr RingLayout kRing = Work::kLayout.channels;
    return Ring(kRing);
  }

  __device__ static bool has_zero_points(const TotalScales& scales) {
    return std::is_integral_v<Sum> && scales.weight_sums.present();
  }

  template <class Change>
  __device__ void transform(Fragment<kChannels>& totals, Change change) const {
    const SharedAddress first = channels_.scales() + 8 * fragment_column(0, 0);
#pragma unroll
    for (int octet = 0; octet < totals.kOctets; ++octet) {
      const auto pair =
          reinterpret_bits<std::array<Channel, 2>>(load_shared<uint4>(first + 64 * octet));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& total = totals.at(octet, i / 2, i % 2);
        total = change(total, tokens_[i / 2], pair[i % 2]);
      }
    }
  }

  const Work& work_;
  int first_row_;
  Ring channels_ = channel_ring();
  Token tokens_[2];
};

}  // namespace quantern
