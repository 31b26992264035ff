#include "device/gemm/block_fp8/prefill.cuh"
#include "gemm/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

template <size_t... kIndex>
constexpr auto make_launchers(std::index_sequence<kIndex...>) {
  return std::array{&launch_kernel<prefill_gemm<kIndex>, PrefillParams>...};
}

constexpr auto kLaunchers = make_launchers(std::make_index_sequence<kPrefillTiles.size()>{});

}  // namespace

Status launch_gemm(const GemmProblem& problem, const PrefillTiling& tiling, Device device,
                   const Launch& launch) {
  const PrefillTile tile = tiling.tile();
  const GemmOutput& out = problem.out;
  const PrefillSchedule schedule(tiling, out.tokens, out.channels, problem.n_offset);
  const CacheHint hint = weight_cache_hint(out.tokens, tile.tokens);
  PrefillParams params{
      .overlap = launch.overlap,
      .paired = tiling.paired,
      .schedule = schedule,
      .k_split = {problem.weight_scales.blocks, tiling.splits},
      .prefetch = {problem.weights, tile.channels, tiling.prefetch, hint},
      .weight_hint = hint,
      .weight_boxes = operand_boxes(problem.weights, tile.channels / (tiling.paired ? 2 : 1),
                                    schedule.lead(), 1, problem.k_offset),
      .token_boxes = operand_boxes(problem.tokens, tile.tokens, 0, 1, problem.k_offset),
      .splits = tiling.splits,
      .n_offset = problem.n_offset,
      .weight_scales = problem.weight_scales,
      .token_scales = problem.token_scales,
      .by_splits = Divisor(tiling.splits),
      .out = out};
  QUANTERN_TRY(encode_operand_maps(problem.weights, params.weight_boxes, params.weight_maps));
  QUANTERN_TRY(encode_operand_maps(problem.tokens, params.token_boxes, params.token_maps));
  if (out.takes_tma() && schedule.lead() == 0) {  // TMA stores take no negative coordinate.
    const int boxes = tile.channels / tile.store_rounds / tile.store_columns();
    QUANTERN_TRY(encode_output_map(out.values, out.tokens, out.channels,
                                   {kWarpRows, tile.store_columns(), boxes}, params.output_map));
  }
  const LaunchShape shape{dim3(tiling.cluster_size(), tiling.clusters), kPrefillThreads,
                          tiling.cluster_size(), PrefillLayout(tile).bytes};
  return kLaunchers[tiling.variant](params, shape, device, launch.stream);
}

}  // namespace quantern
