// The MLA kernel for groups of up to 64 rows, which are those of wgmma.
//
// Warpgroups, in order:
//   two for values  hold the outputs
//   one for scores  holds the queries
//   the loaders     find the pieces, and stream their tiles
// stage.cuh gives the barrier protocol. The score warps wait for the previous kernel before they
// pass on a piece, so the value warps need not.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "device/mla/wide/fp8_loader.cuh"
#include "device/mla/wide/scores.cuh"
#include "device/mla/wide/values.cuh"

namespace quantern {

template <int kCount>
__device__ __forceinline__ void set_registers() {
  if constexpr (kCount > kRegistersPerSm / kWideThreads) {
    cutlass::arch::warpgroup_reg_alloc<kCount>();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kCount>();
  }
}

template <class Loader>
__device__ __forceinline__ void load_pieces(const DecodeParams& params, int warp) {
  await_weights(params.overlap);
  release_successor(params.overlap);
  WidePieces pieces(params);
  if (warp >= kLoaderWarps) return await_inputs();
  Loader loader(params, warp);
#pragma unroll 1
  while (pieces.next()) loader.load(pieces);
  loader.finish();
}

template <class T, class Loader>
__global__ void __launch_bounds__(kWideThreads, 1)
    mla_wide(const __grid_constant__ DecodeParams params) {
  constexpr int kValueRegisters = 160;
  constexpr int kScoreRegisters = 56 + Loader::Stages::kRegisterParts * kPartWidth / 4;
  const int warp = warp_index();
  Loader::Stages::initialize(warp, params.paired);
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
  if (warp < kValueWarps) {
    if (params.has_map && threadIdx.x == 0) cute::prefetch_tma_descriptor(&params.map);
    set_registers<kValueRegisters>();
    ValueWarp<T, Loader>(params, warp).run();
  } else if (warp < kValueWarps + kScoreWarps) {
    set_registers<kScoreRegisters>();
    ScoreWarp<T, Loader>(params, warp - kValueWarps).run();
  } else {
    set_registers<kRegistersPerSm / kWarpgroupSize - 2 * kValueRegisters - kScoreRegisters>();
    load_pieces<Loader>(params, warp - kValueWarps - kScoreWarps);
  }
}

}  // namespace quantern
