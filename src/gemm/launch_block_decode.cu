#include "device/gemm/block_fp8/decode.cuh"
#include "gemm/backends.h"

namespace quantern {

Status launch_gemm(const BlockFp8Problem& problem, const DecodeTiling& tiling, Device device,
                   const Launch& launch) {
  return launch_direct_decode<BlockFp8Operands>(problem, tiling, device, launch);
}

}  // namespace quantern
