// The weight-only GEMM for many tokens, where time is arithmetic.
//
// Only wgmma's rows can come from registers, so channels take them, as in the decode kernel.
// PackedPrefillTiling says how persistent CTAs share the work.
//
// Warps, in order:
//   math warpgroups  one for each 64 channels; one dequantizes while another multiplies
//   two loaders      weights, tokens; the rest of their warpgroup is idle
// Only weights are read ahead of the previous kernel, and only where Overlap allows.
// PackedPrefillLayout maps shared memory, and ring.cuh gives the barrier protocol.
#pragma once

#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/copy_sm90.hpp>

#include "device/gemm/persistent.cuh"
#include "device/gemm/staging.cuh"
#include "device/gemm/weight_only/mainloop.cuh"
#include "device/gemm/weight_only/packed.cuh"
#include "device/overlap.cuh"

namespace quantern {

struct PackedPrefillParams {
  Overlap overlap;
  bool paired;
  PrefillSchedule schedule;
  PackedPrefillLayout layout;
  PackedSource weights;
  OperandBoxes token_boxes;
  GemmOutput out;
  OperandMaps token_maps;
  OutputMap output_map;
};

/// A warp's walk through tokens that have a ring of their own, with a stage for each part.
class RingTokens {
 public:
  __device__ RingTokens(const RingLayout& layout, bool paired) : ring_(layout), release_(paired) {}

  __device__ void acquire(const Ring& /*weights*/, int /*part*/) const { ring_.wait_full(); }

  __device__ SharedOperand rows(const Ring& /*weights*/, int /*part*/) const {
    return SharedOperand::swizzled(ring_.codes());
  }

  __device__ void leave(const Ring& /*weights*/, int /*part*/) {
    previous_ = ring_.empty_address();
    ring_.advance();
  }

  __device__ void release_before(int /*part*/) {
    if (previous_ != 0) release_(shared_at<uint64_t>(previous_));
    previous_ = 0;
  }

 private:
  Ring ring_;
  PairRelease release_;
  SharedAddress previous_ = 0;
};

template <int kVariant, class Dequantize>
class PackedPrefillKernel {
 public:
  __device__ explicit PackedPrefillKernel(const PackedPrefillParams& params) : params_(params) {}

  __device__ void run() const {
    if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&params_.token_maps.full);
    const int warp = warp_index();
    constexpr int kWarps = kMathWarps + 4;
    Ring(params_.layout.weights).initialize(1, kMathWarps, warp, kWarps);
    Ring(params_.layout.tokens)
        .initialize(1, (params_.paired ? 2 : 1) * kMathWarps, kWarps - 1 - warp, kWarps);
    publish_barriers(params_.paired);
    await_weights(params_.overlap);

    if (warp < kMathWarps) {
      cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
      compute(warp);
    } else {
      cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
      if (!cute::elect_one_sync()) return;
      if (warp == kMathWarps) load_weights();
      if (warp == kMathWarps + 1) load_tokens();
    }
  }

 private:
  static constexpr PackedPrefillTile kTile = kPackedPrefillTiles[kVariant];
  static constexpr int kTokens = kTile.tokens;
  static constexpr int kChannels = kTile.channels;
  static constexpr int kMathWarps = kTile.math_warps();
  static constexpr int kLoaderRegisters = 40;
  static constexpr int kMathRegisters = kMathWarps == 8 ? 232 : 152;

  using Staging = OutputStaging<kTokens, kWarpRows, 1>;

  __device__ TileOrigin origin(int tile) const { return params_.schedule.origin(tile, blockIdx.x); }
  __device__ int blocks() const { return params_.weights.last_block + 1; }

  __device__ void load_weights() const {
    Ring ring(params_.layout.weights);
    release_successor(params_.overlap);
    for_each_tile(params_.schedule, [&](int tile) {
      const PackedSource::Loader loader(params_.weights, origin(tile).channel, kChannels);
#pragma unroll 1
      for (int block = 0; block < blocks(); ++block, ring.advance()) {
        ring.wait_empty();
        loader.load(ring, block, 1);
      }
    });
  }

  __device__ void load_tokens() const {
    Ring ring(params_.layout.tokens);
    for_each_tile(params_.schedule, [&](int tile) {
      const PairLoader box(params_.token_boxes, params_.token_maps, origin(tile).token,
                           params_.paired, CacheHint::EVICT_NORMAL);
      box.prefetch_map();
      await_inputs();
#pragma unroll 1
      for (unsigned part = 0; part < 2 * blocks(); ++part, ring.advance()) {
        ring.wait_empty();
        box.load(ring, part / 2, part % 2);
      }
    });
    if (params_.paired) ring.wait_all_empty();
  }

  __device__ void compute(int warp) const {
    const PackedSource::Reader reader(params_.weights, warp * kWarpRows);
    const Staging staging(params_.out, params_.output_map, params_.layout.staging, warp);
    Ring weights(params_.layout.weights);
    RingTokens tokens(params_.layout.tokens, params_.paired);
    await_inputs();

    for_each_tile(params_.schedule, [&](int tile) {
      TileOrigin corner = origin(tile);
      corner.channel += warp * kWarpRows;
      const int channel = corner.channel + lane_index() / 4;
      const uint32_t biases = load_biases(channel);
      Fragment<kTokens> totals{};
      multiply_blocks<(kTokens > 64 ? kMmaSteps : 2)>(totals, Dequantize{}, reader, weights, tokens,
                                                      blocks(), channel);
      staging.reclaim();
      stage(totals, biases, staging);
      staging.send(corner);
    });
    drain_outputs();
  }

  __device__ uint32_t load_biases(int channel) const {
    const GemmOutput& out = params_.out;
    if (out.bias.data == nullptr) return 0;
    return out.bias(0, min(channel, out.channels - 1)) |
           out.bias(0, min(channel + 8, out.channels - 1)) << 16;
  }

  /// A transposing store makes rows of tokens.
  __device__ static void stage(Fragment<kTokens>& totals, uint32_t biases, const Staging& staging) {
    constexpr DType kDType = kDTypeOf<typename Dequantize::Value>;
    const int lane = lane_index();
    const SharedAddress first = staging.at(lane / 16 * 8 + lane % 8, 0, lane / 8 % 2 * 8);
#pragma unroll
    for (int token = 0; token < kTokens; token += 16) {
      const auto pair = [&](int next, int half) {
        const float bias = widen(biases >> 16 * half, kDType);
        const int octet = token / 8 + next;
        return narrow_pair(totals.at(octet, half, 0) + bias, totals.at(octet, half, 1) + bias,
                           kDType);
      };
      cute::SM90_U16x8_STSM_T::copy(pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1),
                                    *shared_at<cute::uint128_t>(first + token * kWarpRows * 2));
    }
  }

  const PackedPrefillParams& params_;
};

template <int kVariant, class Dequantize>
__global__ void __launch_bounds__(kPackedPrefillTiles[kVariant].threads(), 1)
    packed_prefill_gemm(const __grid_constant__ PackedPrefillParams params) {
  PackedPrefillKernel<kVariant, Dequantize>(params).run();
}

}  // namespace quantern
