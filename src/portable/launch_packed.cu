#include "device/portable/kernel.cuh"
#include "device/portable/packed.cuh"
#include "portable/backends.h"

namespace quantern {

Status launch_packed(const PortableGemm& gemm, const PortableTiling& tiling, Device device,
                     const Launch& launch) {
  const ExpertWeights& weights = gemm.weights;
  const PackedSource source({weights.layout, weights.codes}, {}, kStripChannels);
  return with_dequantizer<true, false>(
      weights.layout, gemm.tokens.dtype, [&]<class Dequantize>(Dequantize) {
        return launch_portable_kernel<PackedStrip<Dequantize>>(
            {launch.overlap, tiling, gemm, source}, device, launch.stream);
      });
}

}  // namespace quantern
