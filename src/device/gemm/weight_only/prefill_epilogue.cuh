// Turns a warp's totals, whose rows are channels, into rows of tokens, and sends them.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "device/convert.cuh"
#include "device/gemm/fragment.cuh"
#include "device/gemm/staging.cuh"
#include "device/vector.cuh"

namespace quantern {

/// Each warp sends 16 consecutive channels. With AWQ, a pair of warps holds those of both.
template <class Source, class T, int kTokens>
class PackedPrefillEpilogue {
 public:
  __device__ PackedPrefillEpilogue(const GemmOutput& out, const OutputMap& map, int offset,
                                   int warp)
      : out_(out), staging_(out, map, offset, warp), warp_(warp) {}

  /// Of the thread's two rows, the first of which is `channel`.
  __device__ uint32_t load_biases(int channel) const {
    if (out_.bias.data == nullptr) return 0;
    const int last = out_.channels - 1;
    return out_.bias(0, min(channel, last)) |
           out_.bias(0, min(channel + Reader::channel_of(8), last)) << 16;
  }

  __device__ void run(Fragment<kTokens>& totals, uint32_t biases, TileOrigin corner) const {
    const auto pair = [&](int octet, int half) {
      const float bias = widen(biases >> 16 * half, kDTypeOf<T>);
      return narrow_pair(totals.at(octet, half, 0) + bias, totals.at(octet, half, 1) + bias,
                         kDTypeOf<T>);
    };
    staging_.reclaim();
    if constexpr (Source::kFormat.kind == WeightKind::kAwq) {
      stage_with_neighbour(pair);
    } else {
      stage(pair);
    }
    staging_.send({corner.token, corner.channel + warp_ * kWarpRows});
  }

 private:
  using Reader = typename Source::Reader;

  template <class Pair>
  __device__ void stage(Pair pair) const {
    const int lane = lane_index();
    const SharedAddress first = staging_.at(lane / 16 * 8 + lane % 8, 0, lane / 8 % 2 * 8);
#pragma unroll
    for (int octet = 0; octet < kTokens / 8; octet += 2) {
      cute::SM90_U16x8_STSM_T::copy(pair(octet, 0), pair(octet, 1), pair(octet + 1, 0),
                                    pair(octet + 1, 1),
                                    *shared_at<cute::uint128_t>(first + octet * kOctetBytes));
    }
  }

  /// Transposed, a lane's rows of a token are four consecutive channels.
  template <class Pair>
  __device__ void stage_with_neighbour(Pair pair) const {
    const auto sync = [&] { cutlass::arch::NamedBarrier::sync(2 * kWarpSize, warp_ / 2); };
    const int channel = Reader::channel_of(warp_ * kWarpRows + lane_index() % 4 * 2);
    const SharedAddress first =
        staging_.at(lane_index() / 4, channel / kWarpRows - warp_, channel % kWarpRows);
    sync();  // Both have reclaimed their staging.
#pragma unroll
    for (int octet = 0; octet < kTokens / 8; ++octet) {
      uint2 four;
      cute::SM75_U32x1_MOVM_T::copy(pair(octet, 0), four.x);
      cute::SM75_U32x1_MOVM_T::copy(pair(octet, 1), four.y);
      *shared_at<uint2>(first + octet * kOctetBytes) = four;
    }
    cute::tma_store_fence();
    sync();
  }

  static constexpr int kOctetBytes = 8 * kWarpRows * sizeof(T);

  const GemmOutput& out_;
  OutputStaging<kTokens, kWarpRows, 1> staging_;
  int warp_;
};

}  // namespace quantern
