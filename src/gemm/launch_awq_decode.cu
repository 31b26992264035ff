#include "device/gemm/weight_only/awq.cuh"
#include "device/gemm/weight_only/decode.cuh"
#include "gemm/backends.h"

namespace quantern {

Status launch_gemm(const AwqProblem& problem, const DecodeTiling& tiling, Device device,
                   const Launch& launch) {
  const AwqWeight& weight = problem.weight;
  AwqSource source(weight, tiling.channels, tiling.prefetch,
                   weight_cache_hint(problem.out.tokens, tiling.tokens));
  QUANTERN_TRY(source.encode(weight));
  return launch_weight_only_decode<AwqSource>(
      {{tiling, weight.layout.blocks(), problem.out, launch.overlap}, source}, problem.tokens,
      device, launch.stream);
}

}  // namespace quantern
