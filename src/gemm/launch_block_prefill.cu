#include "device/gemm/block_fp8/prefill.cuh"
#include "gemm/backends.h"

namespace quantern {

Status launch_gemm(const BlockFp8Problem& problem, const PrefillTiling& tiling, Device device,
                   const Launch& launch) {
  return launch_direct_prefill<BlockFp8Prefill>(problem, tiling, device, launch);
}

}  // namespace quantern
