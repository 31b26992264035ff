#include "device/moe/packed_operands.cuh"
#include "gemm/decode_tiling.h"
#include "moe/backends.h"

namespace quantern {
namespace {

template <int kColumns>
Status launch_columns(const SwappedParams<PackedSource>& params, Device device,
                      CUstream_st* stream) {
  return with_dequantizer<(kColumns <= kMaxScaledSumColumns), true>(
      params.source.layout, params.gemm.dtype, [&]<class Dequantize>(Dequantize) {
        return launch_swapped<PackedExpertOperands<Dequantize, kColumns>>(params, device, stream);
      });
}

}  // namespace

Status launch_packed_experts(const ExpertGemm& gemm, const SwappedTiling& tiling, Device device,
                             const Launch& launch) {
  const int columns = tiling.plan.tile_tokens;
  const PackedSource source({gemm.weights.layout, gemm.weights.codes}, expert_cache_hint(columns),
                            tiling.half);
  const auto launcher = columns == 16   ? launch_columns<16>
                        : columns == 32 ? launch_columns<32>
                        : columns == 64 ? launch_columns<64>
                                        : launch_columns<128>;
  return launcher({gemm, tiling, launch.overlap, source}, device, launch.stream);
}

}  // namespace quantern
