#include "device/gemm/weight_only/prefill.cuh"
#include "gemm/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

template <class Dequantize, size_t... kIndex>
constexpr auto make_launchers(std::index_sequence<kIndex...>) {
  return std::array{
      &launch_kernel<packed_prefill_gemm<kIndex, Dequantize>, PackedPrefillParams>...};
}

}  // namespace

Status launch_gemm(const WeightOnlyProblem& problem, const PackedPrefillTiling& tiling,
                   Device device, const Launch& launch) {
  const PackedPrefillTile tile = tiling.tile();
  const GemmOutput& out = problem.out;
  PackedPrefillParams params{
      .overlap = launch.overlap,
      .paired = tiling.paired,
      .schedule = {tiling, out.tokens, out.channels},
      .layout = {tile, format_of(problem.weight.layout), device_facts(device).shared_bytes_per_cta},
      .weights = {problem.weight, weight_cache_hint(out.tokens, tile.tokens), tile.channels},
      .token_boxes = operand_boxes(problem.tokens, tile.tokens / tiling.cluster_size(), 0, 1, 0),
      .out = out};
  QUANTERN_TRY(encode_operand_maps(problem.tokens, params.token_boxes, params.token_maps));
  if (out.takes_tma()) {
    QUANTERN_TRY(encode_output_map(out.values, out.tokens, out.channels,
                                   {tile.tokens, kWarpRows, 1}, params.output_map));
  }
  const LaunchShape shape{dim3(tiling.cluster_size(), tiling.clusters), dim3(tile.threads()),
                          tiling.cluster_size(), params.layout.bytes};
  return with_dequantizer<false, false>(
      problem.weight.layout, out.dtype, [&]<class Dequantize>(Dequantize) {
        constexpr auto kLaunchers =
            make_launchers<Dequantize>(std::make_index_sequence<kPackedPrefillTiles.size()>{});
        return kLaunchers[tiling.variant](params, shape, device, launch.stream);
      });
}

}  // namespace quantern
