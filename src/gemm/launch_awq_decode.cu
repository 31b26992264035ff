#include "device/gemm/weight_only/awq.cuh"
#include "device/gemm/weight_only/decode.cuh"
#include "gemm/backends.h"

namespace quantern {

Status launch_gemm(const AwqProblem& problem, const DecodeTiling& tiling, Device device,
                   const Launch& launch) {
  const AwqWeight& weight = problem.weight;
  AwqSource source(weight, tiling.channels, tiling.prefetch,
                   weight_cache_hint(problem.out.tokens, tiling.tokens));
  const int groups = weight.layout.groups;
  QUANTERN_TRY(encode_plain_map(weight.codes, kBlock, source.row_bytes, source.swizzle_bytes > 16,
                                source.codes_map));
  QUANTERN_TRY(
      encode_plain_map(weight.scales, groups, 2 * tiling.channels, false, source.scales_map));
  QUANTERN_TRY(
      encode_plain_map(weight.zero_points, groups, source.row_bytes, false, source.zeros_map));
  return launch_weight_only_decode<AwqSource>(
      {{tiling, weight.layout.blocks(), problem.out, launch.overlap}, source}, problem.tokens,
      device, launch.stream);
}

}  // namespace quantern
