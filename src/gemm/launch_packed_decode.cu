#include "device/gemm/weight_only/decode.cuh"
#include "device/gemm/weight_only/packed.cuh"
#include "gemm/backends.h"

namespace quantern {

Status launch_gemm(const WeightOnlyProblem& problem, const DecodeTiling& tiling, Device device,
                   const Launch& launch) {
  const CacheHint hint = weight_cache_hint(problem.out.tokens, tiling.tokens);
  return launch_weight_only_decode<PackedSource>(
      {{tiling, problem.weight.layout.blocks(), problem.out, launch.overlap},
       {problem.weight, hint, tiling.channels, tiling.prefetch}},
      problem.tokens, device, launch.stream);
}

}  // namespace quantern
