#include "device/moe/fp8_operands.cuh"
#include "moe/backends.h"

namespace quantern {
namespace {

template <class T>
auto launcher_of(int columns) {
  return columns == 8    ? launch_swapped<Fp8ExpertOperands<T, 8>>
         : columns == 16 ? launch_swapped<Fp8ExpertOperands<T, 16>>
                         : launch_swapped<Fp8ExpertOperands<T, 32>>;
}

}  // namespace

Status launch_fp8_experts(const ExpertGemm& gemm, const SwappedTiling& tiling, Device device,
                          const Launch& launch) {
  SwappedParams<Fp8Source> params(gemm, tiling, launch.overlap, {});
  QUANTERN_TRY(params.source.encode(gemm.weights, tiling.half));
  return with_16bit_element(gemm.dtype, [&]<class T>() {
    return launcher_of<T>(tiling.plan.tile_tokens)(params, device, launch.stream);
  });
}

}  // namespace quantern
