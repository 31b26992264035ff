// The GEMM for few tokens, where time is the weights' trip from memory.
//
// Operands are swapped: channels take wgmma's 64 rows and tokens its flexible side. A CTA computes
// one tile (see DecodeTiling) and exits.
//
// Warps, in order:
//   math warpgroups  load the scales, quantize the tokens if asked to, multiply, and reduce
//   weight loaders   one for each K group, which has its own strand of the weight ring
//   token loader     fills the token ring, unless the kernel quantizes
// Only weights and their scales are read ahead of the previous kernel, where Overlap allows.
// DecodeLayout maps shared memory, and ring.cuh gives the barrier protocol.
#pragma once

#include "device/gemm/decode_epilogue.cuh"
#include "device/gemm/decode_inputs.cuh"
#include "device/gemm/decode_mainloop.cuh"
#include "device/overlap.cuh"

namespace quantern {

__device__ __forceinline__ void stream_weights(const DecodeParams& params, const DecodeWork& work,
                                               int k_group) {
  const DecodeTiling& tiling = params.tiling;
  Ring ring(params.layout.weights.strand(k_group, tiling.k_groups, tiling.weight_steps));
  const BoxLoader box(params.weight_boxes, params.weight_maps, work.origin.channel,
                      params.weight_hint);
  Ring oldest_in_flight = ring;
  int block = work.first_block + k_group * tiling.stacked_blocks;
  release_successor(params.overlap);
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step, ring.advance(), block += params.blocks_per_step) {
    if (step >= tiling.window_steps) {
      oldest_in_flight.wait_full();
      oldest_in_flight.advance();
    }
    if (step >= tiling.weight_steps) ring.wait_empty();
    box.load(ring, 0, block, tiling.stacked_blocks);
  }
}

__device__ __forceinline__ void stream_tokens(const DecodeParams& params, const DecodeWork& work) {
  const int blocks = params.blocks_per_step;
  Ring ring(params.layout.tokens);
  const BoxLoader box(params.token_boxes, params.token_maps, work.origin.token,
                      CacheHint::EVICT_NORMAL);
  box.prefetch_map();
  await_inputs();
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step, ring.advance()) {
    if (step >= params.tiling.token_steps) ring.wait_empty();
    box.load(ring, 0, work.first_block + step * blocks, blocks);
  }
}

template <int kColumns, bool kQuantizes>
__device__ __forceinline__ void compute_decode_tile(const DecodeParams& params,
                                                    const DecodeWork& work, int warp) {
  ScaleCopy(params, work, params.weight_scales,
            unsigned(params.n_offset + work.origin.channel) / kBlock,
            params.tiling.weight_scale_rows(), params.layout.weight_scales)
      .start();
  std::conditional_t<kQuantizes, ResidentTokens, StreamedTokens> tokens(params, work);
  await_inputs();
  tokens.start();

  // The rest of the set-up hides behind those loads.
  const MathRole role(params, warp);
  DecodeMainloop<kColumns, kQuantizes> mainloop(params, work, role);
  DecodeEpilogue<kColumns> epilogue(params, work, role, warp);
  tokens.finish();
  cute::cp_async_wait<0>();
  sync_math_threads(params);

  Fragment<kColumns> totals{};
  mainloop.run(totals, work.steps);
  epilogue.run(totals);
}

template <int kColumns, bool kQuantizes>
__global__ void __maxnreg__(decode_registers(kColumns))
    decode_gemm(const __grid_constant__ DecodeParams params) {
  if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&params.weight_maps.full);
  await_weights(params.overlap);
  if (blockIdx.y >= params.schedule.tiles()) {  // See DecodeTiling::clusters.
    release_successor(params.overlap);
    return await_inputs();
  }
  const DecodeWork work(params);
  const int math_warps = unsigned(params.math_threads) / kWarpSize;
  const int warp = warp_index();
  const int warps = blockDim.x / kWarpSize;

  // Setting up a barrier waits for the warp's loads, so the last two warps only prefetch.
  WeightPrefetch::Loads prefetch;
  if (warp >= warps - WeightPrefetch::kWarps) {
    prefetch = params.prefetch.start(work.origin.channel, work.first_block);
  } else {
    const int helpers = warps - WeightPrefetch::kWarps;
    Ring(params.layout.weights).initialize(1, 4 * params.tiling.channel_groups(), warp, helpers);
    if constexpr (!kQuantizes) {
      Ring(params.layout.tokens).initialize(1, math_warps, helpers - 1 - warp, helpers);
    }
  }
  __syncthreads();

  if (warp < math_warps) return compute_decode_tile<kColumns, kQuantizes>(params, work, warp);
  if (cute::elect_one_sync()) {
    const int loader = warp - math_warps;
    if (loader < params.tiling.k_groups) {
      stream_weights(params, work, loader);
    } else if constexpr (!kQuantizes) {
      stream_tokens(params, work);
    }
  }
  __syncwarp();
  WeightPrefetch::finish(prefetch);
}

}  // namespace quantern
