#include "device/gemm/weight_only/packed.cuh"
#include "device/gemm/weight_only/prefill.cuh"
#include "gemm/backends.h"

namespace quantern {

Status launch_gemm(const WeightOnlyProblem& problem, const PackedPrefillTiling& tiling,
                   Device device, const Launch& launch) {
  const auto [tokens, channels] = tiling.tile();
  const PackedSource source(problem.weight, weight_cache_hint(problem.out.tokens, tokens),
                            channels);
  return launch_weight_only_prefill(problem, source, tiling, device, launch);
}

}  // namespace quantern
