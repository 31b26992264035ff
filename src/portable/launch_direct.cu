#include "device/portable/direct.cuh"
#include "device/portable/kernel.cuh"
#include "portable/backends.h"

namespace quantern {

Status launch_direct(const PortableGemm& gemm, const PortableTiling& tiling, Device device,
                     const Launch& launch) {
  const auto with = [&]<class Code, bool kBlockScales = false>() {
    return launch_portable_kernel<DirectStrip<Code, kBlockScales>>(
        {launch.overlap, tiling, gemm, {}}, device, launch.stream);
  };
  if (gemm.quantizes || gemm.block_scales.present()) return with.operator()<__nv_fp8_e4m3, true>();
  if (gemm.tokens.dtype == DType::kFloat8E4M3) return with.operator()<__nv_fp8_e4m3>();
  if (gemm.tokens.dtype == DType::kInt8) return with.operator()<int8_t>();
  return with_16bit_element(gemm.tokens.dtype, with);
}

}  // namespace quantern
