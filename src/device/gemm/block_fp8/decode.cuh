// Block-FP8 operands for the decode kernel. Resident tokens are quantized as they come in.
#pragma once

#include "device/gemm/block_fp8/decode_inputs.cuh"
#include "device/gemm/block_fp8/decode_mainloop.cuh"
#include "device/gemm/decode_epilogue.cuh"

namespace quantern {

template <int kColumns, bool kQuantizes, bool kSerial>
struct BlockFp8Operands : DirectOperands<BlockFp8Scales, kColumns, kQuantizes> {
  using Stages = DecodeStages<kQuantizes, kSerial>;

  __device__ static void compute(const BlockFp8DecodeParams& params, const DecodeWork& work,
                                 int warp) {
    ScaleCopy(params, work, params.scales.weights,
              unsigned(params.n_offset + work.origin.channel) / kBlock,
              params.tiling.weight_scale_rows(), params.layout.weight_scales)
        .start();
    std::conditional_t<kQuantizes, QuantizedTokens, StreamedTokens> tokens(params, work);
    await_inputs();
    tokens.start();

    // The rest of the set-up hides behind those loads.
    const MathRole role(params, warp);
    DecodeMainloop<kColumns, Stages> mainloop(params, work, role);
    DecodeEpilogue<kColumns> epilogue(params, work, role, warp);
    tokens.finish();
    cute::cp_async_wait<0>();
    sync_math_threads(params);

    Fragment<kColumns> totals{};
    mainloop.run(totals, Stages::turns(params, work));
    epilogue.run(totals);
  }
};

}  // namespace quantern
