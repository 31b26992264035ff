// What the portable kernel and its formats share. A format is a class for one warp's strip:
//
//   Source, Sum, kBlockScales
//   Strip(params, place)
//   load(record)                     starts to copy its next K block
//   multiply(totals, stage)          adds that block's products
//   finish(totals)
#pragma once

#include "device/async_copy.cuh"
#include "device/gemm/fragment.cuh"
#include "device/warp_mma.cuh"
#include "portable/plan.h"
#include "quantern/launch.h"

namespace quantern {

template <class Source>
struct PortableParams {
  Overlap overlap;
  PortableTiling tiling;
  PortableGemm gemm;
  Source source;
};

struct StripPlace {
  int expert;
  int part;
  int channel;  ///< The first, counted from the start of a shard's first block.
  int first_block;
};

/// A warp's operands in a stage.
struct StripStage {
  SharedAddress record;
  SharedAddress tokens;  ///< The lane's row of the first `ldmatrix`.
  int octet_bytes;
  SharedAddress token_scales;
  SharedAddress weight_scale;
};

/// Multiplies by the `index`-th 64 bytes of an octet of tokens, which are two steps.
template <class Code, class Sum>
__device__ __forceinline__ void multiply_steps(Sum* sums, const uint32_t (&rows)[2][4],
                                               const StripStage& stage, int octet, int index) {
  uint32_t tokens[4];
  load_matrices(tokens, stage.tokens + octet * stage.octet_bytes + 64 * index);
  multiply_add<Code>(sums, rows[0], tokens[0], tokens[1]);
  multiply_add<Code>(sums, rows[1], tokens[2], tokens[3]);
}

}  // namespace quantern
