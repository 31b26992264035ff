#include "device/gemm/weight_only/awq.cuh"
#include "device/gemm/weight_only/prefill.cuh"
#include "gemm/backends.h"

namespace quantern {

Status launch_gemm(const AwqProblem& problem, const PackedPrefillTiling& tiling, Device device,
                   const Launch& launch) {
  const auto [tokens, channels] = tiling.tile();
  AwqSource source(problem.weight, channels, {}, weight_cache_hint(problem.out.tokens, tokens));
  QUANTERN_TRY(source.encode(problem.weight));
  return launch_weight_only_prefill(problem, source, tiling, device, launch);
}

}  // namespace quantern
