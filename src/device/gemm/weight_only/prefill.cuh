// The weight-only GEMM for many tokens, where time is arithmetic. `Source` is the layout of the
// weights.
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

#include "device/gemm/persistent.cuh"
#include "device/gemm/weight_only/mainloop.cuh"
#include "device/gemm/weight_only/prefill_epilogue.cuh"
#include "device/overlap.cuh"
#include "runtime/checks.h"
#include "runtime/launch.cuh"

namespace quantern {

template <class Source>
struct PackedPrefillParams {
  Overlap overlap;
  bool paired;
  PrefillSchedule schedule;
  PackedPrefillLayout layout;
  int blocks;
  Source weights;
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

template <class Source, int kVariant, class Dequantize>
class PackedPrefillKernel {
 public:
  __device__ explicit PackedPrefillKernel(const PackedPrefillParams<Source>& params)
      : params_(params) {}

  __device__ void run() const {
    if (threadIdx.x == 0) {
      params_.weights.prefetch_maps();
      cute::prefetch_tma_descriptor(&params_.token_maps.full);
    }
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

  using Reader = typename Source::Reader;

  __device__ TileOrigin origin(int tile) const { return params_.schedule.origin(tile, blockIdx.x); }

  __device__ void load_weights() const {
    Ring ring(params_.layout.weights);
    release_successor(params_.overlap);
    for_each_tile(params_.schedule, [&](int tile) {
      const typename Source::Loader loader(params_.weights, origin(tile).channel, kChannels);
#pragma unroll 1
      for (int block = 0; block < params_.blocks; ++block, ring.advance()) {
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
      for (unsigned part = 0; part < 2 * params_.blocks; ++part, ring.advance()) {
        ring.wait_empty();
        box.load(ring, part / 2, part % 2);
      }
    });
    if (params_.paired) ring.wait_all_empty();
  }

  __device__ void compute(int warp) const {
    const Reader reader(params_.weights, warp * kWarpRows);
    const PackedPrefillEpilogue<Source, typename Dequantize::Value, kTokens> epilogue(
        params_.out, params_.output_map, params_.layout.staging, warp);
    Ring weights(params_.layout.weights);
    RingTokens tokens(params_.layout.tokens, params_.paired);
    await_inputs();

    for_each_tile(params_.schedule, [&](int tile) {
      const TileOrigin corner = origin(tile);
      const int channel = corner.channel + Reader::channel_of(warp * kWarpRows + lane_index() / 4);
      const uint32_t biases = epilogue.load_biases(channel);
      Fragment<kTokens> totals{};
      multiply_blocks<(kTokens > 64 ? kMmaSteps : 2)>(totals, Dequantize{}, reader, weights, tokens,
                                                      params_.blocks, channel);
      epilogue.run(totals, biases, corner);
    });
    drain_outputs();
  }

  const PackedPrefillParams<Source>& params_;
};

template <class Source, int kVariant, class Dequantize>
__global__ void __launch_bounds__(kPackedPrefillTiles[kVariant].threads(), 1)
    packed_prefill_gemm(const __grid_constant__ PackedPrefillParams<Source> params) {
  PackedPrefillKernel<Source, kVariant, Dequantize>(params).run();
}

/// `weights` is a Source of the problem's.
template <class Problem, class Source>
Status launch_weight_only_prefill(const Problem& problem, const Source& weights,
                                  const PackedPrefillTiling& tiling, Device device,
                                  const Launch& launch) {
  constexpr WeightKind kKind = Source::kFormat.kind;
  const PackedPrefillTile tile = tiling.tile();
  const GemmOutput& out = problem.out;
  PackedPrefillParams<Source> params{
      .overlap = launch.overlap,
      .paired = tiling.paired,
      .schedule = {tiling, out.tokens, out.channels},
      .layout = {tile, format_of(weights.layout, kKind), device_facts(device).shared_bytes_per_cta},
      .blocks = weights.layout.blocks(),
      .weights = weights,
      .token_boxes = operand_boxes(problem.tokens, tile.tokens / tiling.cluster_size(), 0, 1, 0),
      .out = out};
  QUANTERN_TRY(encode_operand_maps(problem.tokens, params.token_boxes, params.token_maps));
  if (out.takes_tma()) {
    QUANTERN_TRY(encode_output_map(out.values, out.tokens, out.channels,
                                   {tile.tokens, kWarpRows, 1}, params.output_map));
  }
  const LaunchShape shape{dim3(tiling.cluster_size(), tiling.clusters), dim3(tile.threads()),
                          tiling.cluster_size(), params.layout.bytes};
  return with_dequantizer<false, kKind == WeightKind::kAwq>(
      weights.layout, out.dtype, [&]<class Dequantize>(Dequantize) {
        constexpr auto kLaunchers = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
          return std::array{&launch_kernel<packed_prefill_gemm<Source, kIndex, Dequantize>,
                                           PackedPrefillParams<Source>>...};
        }(std::make_index_sequence<packed_prefill_variants(kKind)>{});
        return kLaunchers[tiling.variant](params, shape, device, launch.stream);
      });
}

}  // namespace quantern
