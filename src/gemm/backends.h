// What the checked block-FP8 calls hand to a backend. No problem is empty.
#pragma once

#include "gemm/problem.h"
#include "gemm/tiling.h"
#include "quantern/launch.h"
#include "quantern/status.h"

namespace quantern {

void block_gemm_on_cpu(const GemmProblem& problem);

Status launch_block_gemm(const GemmProblem& problem, const DecodeTiling& tiling, Device device,
                         const Launch& launch);
Status launch_block_gemm(const GemmProblem& problem, const PrefillTiling& tiling, Device device,
                         const Launch& launch);

/// Copies FP8 rows that TMA cannot read into dense ones.
Status launch_pack_rows(const Rows& rows, uint8_t* packed, Device device, const Launch& launch);

}  // namespace quantern
