#include "device/gemm/decode.cuh"
#include "gemm/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

template <size_t... kIndex>
constexpr auto make_launchers(std::index_sequence<kIndex...>) {
  return std::array{&launch_kernel<
      decode_gemm<kDecodeVariants[kIndex].columns, kDecodeVariants[kIndex].quantizes>,
      DecodeParams>...};
}

constexpr auto kLaunchers = make_launchers(std::make_index_sequence<kDecodeVariants.size()>{});

}  // namespace

Status launch_block_gemm(const GemmProblem& problem, const DecodeTiling& tiling, Device device,
                         const Launch& launch) {
  const int k_blocks = problem.weight_scales.blocks;
  const DecodeLayout layout(tiling, k_blocks);
  const CacheHint hint = weight_cache_hint(problem.out.tokens, tiling.tokens);
  DecodeParams params{.overlap = launch.overlap,
                      .schedule = {tiling, problem.out.tokens, problem.out.channels},
                      .k_split = {ceil_div(k_blocks, tiling.blocks_per_step()), tiling.splits},
                      .blocks_per_step = tiling.blocks_per_step(),
                      .math_threads = tiling.warpgroups() * kWarpgroupSize,
                      .prefetch = {problem.weights, tiling.channels, tiling.prefetch, hint},
                      .tiling = tiling,
                      .layout = layout,
                      .weight_hint = hint,
                      .weight_boxes = operand_boxes(problem.weights, tiling.channels, 0,
                                                    tiling.stacked_blocks, problem.k_offset),
                      .token_boxes = operand_boxes(problem.tokens, tiling.tokens, 0,
                                                   tiling.blocks_per_step(), problem.k_offset),
                      .n_offset = problem.n_offset,
                      .power_of_two_scales = problem.power_of_two_scales,
                      .weight_scales = problem.weight_scales,
                      .token_scales = problem.token_scales,
                      .by_channels = Divisor(tiling.channels),
                      .by_channel_groups = Divisor(tiling.channel_groups()),
                      .by_splits = Divisor(tiling.splits),
                      .out = problem.out,
                      .x = problem.tokens};
  QUANTERN_TRY(encode_operand_maps(problem.weights, params.weight_boxes, params.weight_maps));
  if (!tiling.quantizes) {
    QUANTERN_TRY(encode_operand_maps(problem.tokens, params.token_boxes, params.token_maps));
  }
  const auto variant =
      std::ranges::find(kDecodeVariants, tiling.variant()) - kDecodeVariants.begin();
  const LaunchShape shape{dim3(tiling.splits, tiling.clusters), dim3(tiling.threads()),
                          tiling.splits, tiling.shared_bytes};
  return kLaunchers[variant](params, shape, device, launch.stream);
}

}  // namespace quantern
