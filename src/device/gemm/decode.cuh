// The GEMM for few tokens, where time is the weights' trip from memory.
//
// Operands are swapped: channels take wgmma's 64 rows and tokens its flexible side. A CTA computes
// one tile (see DecodeTiling) and exits.
//
// Warps, in order:
//   math warpgroups  load any scales, quantize the tokens if asked to, multiply, and reduce
//   weight loaders   one for each K group, which has its own strand of the weight ring
//   token loader     fills the token ring, unless the kernel quantizes
// Only weights and their scales are read ahead of the previous kernel, where Overlap allows.
// DecodeLayout maps shared memory, and ring.cuh gives the barrier protocol.
//
// `Operands` is all that depends on the format:
//   Params         DecodeParams and its own
//   prefetch_maps  may run before any wait
//   prefetch       see WeightPrefetch
//   weight_loader  has `load(ring, first block, blocks)`
//   token_loader   likewise
//   compute        a math warp's work
#pragma once

#include "device/gemm/decode_params.cuh"
#include "device/overlap.cuh"
#include "runtime/launch.cuh"

namespace quantern {

template <class Loader>
__device__ __forceinline__ void stream_weights(const DecodeParams& params, const DecodeWork& work,
                                               const Loader& loader, int k_group) {
  const DecodeTiling& tiling = params.tiling;
  Ring ring = weight_ring(params, k_group);
  Ring oldest_in_flight = ring;
  int block = work.first_block + k_group * tiling.stage_blocks();
  release_successor(params.overlap);
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step, ring.advance(), block += params.blocks_per_step) {
    if (step >= tiling.window_steps) {
      oldest_in_flight.wait_full();
      oldest_in_flight.advance();
    }
    if (step >= tiling.weight_steps) ring.wait_empty();
    loader.load(ring, block, tiling.stage_blocks());
  }
}

template <class Loader>
__device__ __forceinline__ void stream_tokens(const DecodeParams& params, const DecodeWork& work,
                                              const Loader& loader, int blocks) {
  Ring ring(params.layout.tokens);
  await_inputs();
#pragma unroll 1
  for (int block = work.first_block; block < work.first_block + work.blocks;
       block += blocks, ring.advance()) {
    ring.wait_empty();
    loader.load(ring, block, blocks);
  }
}

template <class Operands>
__global__ void __maxnreg__(Operands::kFormat.decode_registers(Operands::kColumns))
    decode_gemm(const __grid_constant__ typename Operands::Params params) {
  constexpr OperandFormat kFormat = Operands::kFormat;
  if (threadIdx.x == 0) Operands::prefetch_maps(params);
  await_weights(params.overlap);
  if (blockIdx.y >= params.schedule.tiles() &&
      !params.tiling.repeats) {  // See DecodeTiling::clusters.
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
    prefetch = Operands::prefetch(params, work);
  } else {
    const int helpers = warps - WeightPrefetch::kWarps;
    const int readers = 4 * params.row_groups;
    Ring(params.layout.weights).initialize(1, readers, warp, helpers);
    if constexpr (Operands::kStreamsTokens) {
      Ring(params.layout.tokens)
          .initialize(1, kFormat.in_registers() ? readers : math_warps, helpers - 1 - warp,
                      helpers);
    }
  }
  __syncthreads();

  if (warp < math_warps) return Operands::compute(params, work, warp);
  if (cute::elect_one_sync()) {
    const int loader = warp - math_warps;
    if (loader < params.tiling.k_groups) {
      stream_weights(params, work, Operands::weight_loader(params, work), loader);
    } else if constexpr (Operands::kStreamsTokens) {
      stream_tokens(params, work, Operands::token_loader(params, work),
                    kFormat.in_registers() ? params.tiling.stacked_blocks : params.blocks_per_step);
    }
  }
  __syncwarp();
  WeightPrefetch::finish(prefetch);
}

/// Returns `use.operator()<kColumns>()` for the tiling's size of wgmma.
template <int kWidest, int kColumns = kLeastDecodeColumns, class Use>
Status with_columns(const DecodeTiling& tiling, Use use) {
  if constexpr (kColumns < kWidest) {
    if (tiling.columns() > kColumns)
      return with_columns<kWidest, decode_columns(kColumns + 1)>(tiling, use);
  }
  return use.template operator()<kColumns>();
}

template <class Operands>
Status launch_decode(const typename Operands::Params& params, Device device, CUstream_st* stream) {
  const DecodeTiling& tiling = params.tiling;
  const LaunchShape shape{dim3(tiling.splits, tiling.clusters), dim3(tiling.threads()),
                          tiling.splits, tiling.shared_bytes};
  return launch_kernel<decode_gemm<Operands>>(params, shape, device, stream);
}

}  // namespace quantern
