// The GEMM for cards without wgmma and TMA: one mainloop of cp.async and mma.sync, for all formats,
// dense or grouped. portable/plan.h has its tiling. Channels take mma's rows.
#pragma once

#include "device/overlap.cuh"
#include "device/portable/epilogue.cuh"
#include "device/portable/lone_token.cuh"
#include "runtime/launch.cuh"

namespace quantern {

template <class Strip, int kColumns>
__device__ __forceinline__ void multiply_tile(const PortableParams<typename Strip::Source>& params,
                                              ExpertTile tile, int channel_tile) {
  const PortableTiling& tiling = params.tiling;
  const ExpertWeights& weights = params.gemm.weights;
  const int warp = warp_index();
  const int own_strip = warp & (tiling.strips - 1);
  const int group = warp >> log2_of(tiling.strips);
  const int part_strips = weights.gated() ? tiling.strips / 2 : tiling.strips;
  const int first_channel = channel_tile * part_strips * kStripChannels;
  const int first_block = blockIdx.y * tiling.split_blocks;
  const StripPlace place{tile.expert, own_strip >= part_strips,
                         first_channel + (own_strip & (part_strips - 1)) * kStripChannels,
                         first_block + group};
  Strip strip(params, place);
  PortableEpilogue<typename Strip::Sum> epilogue(params.gemm, tiling, first_channel,
                                                 part_strips * kStripChannels);
  // A narrow tile has the registers to spare its end this wait.
  constexpr bool kLoadsEarly = kColumns <= 16;
  if (kLoadsEarly) epilogue.load_channel(tile.expert);
  const TileTokens tokens(params.gemm, tiling, tile);

  const int end_block = min(first_block + tiling.split_blocks, weights.blocks());
  const int record = warp * tiling.record_bytes;
  const int weight_scale = tiling.scales_at() + 4 * (tiling.k_groups * kColumns + warp);
  const int token_row = tiling.tokens_at() + group * tiling.block_bytes +
                        min(lane_index() % 8, tiling.token_rows - 1) * tiling.token_pitch() +
                        lane_index() / 8 * kChunk;
  const SharedAddress first_stage = shared_address(tiling.stages_at());
  const int stage_bytes = pinned(tiling.stage_bytes());
  const SharedAddress last_stage = pinned(first_stage + (tiling.stages - 1) * stage_bytes);
  const auto after = [&](SharedAddress stage) {
    return stage == last_stage ? first_stage : stage + stage_bytes;
  };

  const bool quantizes = Strip::kBlockScales && kColumns == kVector && params.gemm.quantizes;
  SharedAddress empty = first_stage;
  int loaded = first_block;
  const auto load_stage = [&] {
    const int block = loaded + group;
    if (block < end_block) strip.load(empty + record);
    if (loaded < end_block && !quantizes) tokens.load(empty, loaded);
    if (Strip::kBlockScales && loaded < end_block) {
      if (!quantizes) tokens.load_scales(empty, loaded);
      if (lane_index() == 0) {
        load_scale(&weights.scales_of(place.expert, place.part)(place.channel / kBlock, block),
                   empty + weight_scale, block < end_block && place.channel < weights.outputs());
      }
    }
    cute::cp_async_fence();
    loaded += tiling.k_groups;
    empty = after(empty);
  };
#pragma unroll 1
  for (int stage = 1; stage < tiling.stages; ++stage) load_stage();
  if (quantizes) quantize_lone_token(params.gemm, tiling, first_block, end_block);

  Fragment<kColumns, typename Strip::Sum> totals{};
  SharedAddress full = first_stage;
#pragma unroll 1
  for (int first = first_block; first < end_block; first += tiling.k_groups, full = after(full)) {
    await_copies<kMaxPortableStages - 2>(tiling.stages - 2);
    __syncthreads();  // This stage has landed, and all warps have left the one before.
    load_stage();
    const int block = first + group;
    if (block >= end_block) continue;
    StripStage stage{full + record, full + token_row, 8 * tiling.token_pitch(),
                     full + tiling.scales_at() + 4 * group * kColumns, full + weight_scale};
    if (quantizes) {
      stage.tokens =
          shared_address(tiling.resident_at() + block * kBlock + lane_index() / 8 * kChunk);
      stage.token_scales = shared_address(tiling.resident_scales_at() + 4 * block);
    }
    strip.multiply(totals, stage);
  }
  if (!kLoadsEarly) epilogue.load_channel(tile.expert);
  strip.finish(totals);
  epilogue.run(totals, own_strip, group, tokens.count());
}

/// Neighbouring CTAs share their weights, or if those are experts', their tokens.
template <class Strip, int kColumns>
__global__ void __launch_bounds__(kMaxPortableWarps* kWarpSize, 2)
    portable_gemm(const __grid_constant__ PortableParams<typename Strip::Source> params) {
  const PortableGemm& gemm = params.gemm;
  const unsigned neighbours =
      gemm.of_experts() ? params.tiling.channel_tiles : params.tiling.token_tiles;
  const int major = blockIdx.x / neighbours;
  const int minor = blockIdx.x - major * neighbours;
  await_inputs();
  release_successor(params.overlap);
  ExpertTile tile{minor * kColumns, 0, uint16_t(min(gemm.out.tokens - minor * kColumns, kColumns))};
  if (gemm.is_sorted()) {
    if (major >= *gemm.table.count) return;
    tile = gemm.table.tiles[major];
  } else if (gemm.of_experts()) {
    const int expert = gemm.routing.expert(major);
    if (expert == kNoExpert) return;
    tile = {major, uint16_t(expert), 1};
  }
  multiply_tile<Strip, kColumns>(params, tile, gemm.of_experts() ? minor : major);
}

template <class Strip, int kColumns = kMaxPortableColumns>
Status launch_portable_kernel(const PortableParams<typename Strip::Source>& params, Device device,
                              cudaStream_t stream) {
  const PortableTiling& tiling = params.tiling;
  if constexpr (kColumns > kVector) {
    if (tiling.columns < kColumns)
      return launch_portable_kernel<Strip, kColumns / 2>(params, device, stream);
  }
  const LaunchShape shape{dim3(unsigned(tiling.token_tiles) * tiling.channel_tiles, tiling.splits),
                          tiling.warps() * kWarpSize, 1, tiling.shared_bytes()};
  return launch_kernel<portable_gemm<Strip, kColumns>>(params, shape, device, stream);
}

}  // namespace quantern
