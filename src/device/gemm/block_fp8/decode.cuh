// Block-FP8 operands for the decode kernel. Resident tokens are quantized as they come in.
#pragma once

#include "device/gemm/block_fp8/decode_inputs.cuh"
#include "device/gemm/block_fp8/decode_mainloop.cuh"
#include "device/gemm/decode_epilogue.cuh"

namespace quantern {

template <int kMmaColumns, bool kQuantizes>
struct BlockFp8Operands {
  using Params = BlockFp8DecodeParams;
  static constexpr OperandFormat kFormat{};
  static constexpr int kColumns = kMmaColumns;
  static constexpr bool kStreamsTokens = !kQuantizes;

  __device__ static void prefetch_maps(const Params& params) {
    cute::prefetch_tma_descriptor(&params.weight_maps.full);
  }

  __device__ static WeightPrefetch::Loads prefetch(const Params& params, const DecodeWork& work) {
    return params.prefetch.start(work.origin.channel, work.first_block);
  }

  __device__ static BoxLoader weight_loader(const Params& params, const DecodeWork& work) {
    return {params.weight_boxes, params.weight_maps, work.origin.channel, params.weight_hint};
  }

  __device__ static BoxLoader token_loader(const Params& params, const DecodeWork& work) {
    const BoxLoader loader(params.token_boxes, params.token_maps, work.origin.token,
                           CacheHint::EVICT_NORMAL);
    loader.prefetch_map();
    return loader;
  }

  __device__ static void compute(const Params& params, const DecodeWork& work, int warp) {
    ScaleCopy(params, work, params.weight_scales,
              unsigned(params.n_offset + work.origin.channel) / kBlock,
              params.tiling.weight_scale_rows(), params.layout.weight_scales)
        .start();
    std::conditional_t<kQuantizes, QuantizedTokens, StreamedTokens> tokens(params, work);
    await_inputs();
    tokens.start();

    // The rest of the set-up hides behind those loads.
    const MathRole role(params, warp);
    DecodeMainloop<kColumns, kQuantizes> mainloop(params, work, role);
    DecodeEpilogue<kColumns> epilogue(params, work, role, warp);
    tokens.finish();
    cute::cp_async_wait<0>();
    sync_math_threads(params);

    Fragment<kColumns> totals{};
    mainloop.run(totals, work.steps);
    epilogue.run(totals);
  }
};

}  // namespace quantern
