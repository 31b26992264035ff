#include "device/moe/fp8_operands.cuh"
#include "moe/backends.h"

namespace quantern {

Status launch_fp8_experts(const ExpertGemm& gemm, const SwappedTiling& tiling, Device device,
                          const Launch& launch) {
  SwappedParams<Fp8Source> params(gemm, tiling, launch.overlap, {});
  QUANTERN_TRY(params.source.encode(gemm.weights, tiling.half));
  return with_16bit_element(gemm.dtype, [&]<class T>() {
    const int columns = tiling.plan.tile_tokens;
    const auto launcher = columns == 8    ? launch_swapped<Fp8ExpertOperands<T, 8>>
                          : columns == 16 ? launch_swapped<Fp8ExpertOperands<T, 16>>
                                          : launch_swapped<Fp8ExpertOperands<T, 32>>;
    return launcher(params, device, launch.stream);
  });
}

}  // namespace quantern
