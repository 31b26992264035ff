#include "device/gemm/block_fp8/decode.cuh"
#include "device/gemm/decode.cuh"
#include "gemm/backends.h"

namespace quantern {

Status launch_gemm(const GemmProblem& problem, const DecodeTiling& tiling, Device device,
                   const Launch& launch) {
  const CacheHint hint = weight_cache_hint(problem.out.tokens, tiling.tokens);
  BlockFp8DecodeParams params{
      {tiling, problem.weight_scales.blocks, problem.out, launch.overlap},
      {problem.weights, tiling.channels, tiling.prefetch, hint},
      hint,
      operand_boxes(problem.weights, tiling.channels, 0, tiling.stacked_blocks, problem.k_offset),
      operand_boxes(problem.tokens, tiling.tokens, 0, tiling.blocks_per_step(), problem.k_offset),
      problem.n_offset,
      problem.power_of_two_scales,
      problem.weight_scales,
      problem.token_scales,
      problem.tokens};
  QUANTERN_TRY(encode_operand_maps(problem.weights, params.weight_boxes, params.weight_maps));
  if (!tiling.quantizes) {
    QUANTERN_TRY(encode_operand_maps(problem.tokens, params.token_boxes, params.token_maps));
  }
  return with_columns<OperandFormat{}.max_decode_columns()>(tiling, [&]<int kColumns>() {
    return tiling.quantizes
               ? launch_decode<BlockFp8Operands<kColumns, true>>(params, device, launch.stream)
               : launch_decode<BlockFp8Operands<kColumns, false>>(params, device, launch.stream);
  });
}

}  // namespace quantern
