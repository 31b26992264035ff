// Weight-only operands for the decode kernel. `Source` is the layout of the weights.
#pragma once

#include <climits>

#include "device/gemm/decode.cuh"
#include "device/gemm/decode_epilogue.cuh"
#include "device/gemm/weight_only/mainloop.cuh"
#include "device/gemm/weight_only/stage_tokens.cuh"
#include "device/overlap.cuh"
#include "runtime/checks.h"

namespace quantern {

/// 16-bit tokens. A loader has time for about one copy in each stage.
struct TokenMaps {
  int whole_blocks;
  CUtensorMap whole;  ///< Moves a stage at once.
  CUtensorMap
      parts;  ///< Moves one part of one block, for a stage that reaches past the whole ones.

  Status encode(const Rows& rows, const DecodeTiling& tiling) {
    // Blocks past the last arrive as zeros from either map.
    const bool ragged = rows.width % kBlock != 0;
    whole_blocks = ragged ? rows.width / kBlock : INT_MAX;
    if (ragged) QUANTERN_TRY(encode_plain_map(rows, tiling.tokens, kBlock, true, parts));
    if (whole_blocks < tiling.stacked_blocks) return {};
    return encode_parted_map(rows, tiling.tokens, tiling.stacked_blocks, whole);
  }
};

template <class Source>
struct WeightOnlyDecodeParams : DecodeParams {
  Source weights;
  TokenMaps tokens;
};

class TokenLoader {
 public:
  __device__ TokenLoader(const TokenMaps& maps, int first_token, int tokens)
      : maps_(maps), first_token_(first_token), box_bytes_(tokens * kBlock) {}

  __device__ void load(const Ring& ring, int first_block, int blocks) const {
    constexpr auto kHint = uint64_t(CacheHint::EVICT_NORMAL);
    ring.expect(2 * blocks * box_bytes_);
    if (first_block + blocks <= maps_.whole_blocks) {
      return cute::SM90_TMA_LOAD_4D::copy(&maps_.whole, ring.full_barrier(), kHint,
                                          shared_at(ring.codes()), 0, first_token_, first_block, 0);
    }
#pragma unroll 1
    for (int box = 0; box < 2 * blocks; ++box) {
      const int part = box >= blocks;
      const int column = (first_block + box - part * blocks) * kBlock + part * (kBlock / 2);
      cute::SM90_TMA_LOAD_3D::copy(&maps_.parts, ring.full_barrier(), kHint,
                                   shared_at(ring.codes() + box * box_bytes_), column, first_token_,
                                   0);
    }
  }

 private:
  const TokenMaps& maps_;
  int first_token_;
  int box_bytes_;
};

template <class Source, int kMmaColumns, class Dequantize>
struct WeightOnlyOperands {
  using Params = WeightOnlyDecodeParams<Source>;
  static constexpr OperandFormat kFormat{Source::kFormat.kind, kBlock * Dequantize::kBits / 8};
  static constexpr int kColumns = kMmaColumns;
  static constexpr bool kStreamsTokens = true;

  __device__ static void prefetch_maps(const Params& params) { params.weights.prefetch_maps(); }

  __device__ static WeightPrefetch::Loads prefetch(const Params& params, const DecodeWork& work) {
    if (threadIdx.x == blockDim.x - 1 && params.tokens.whole_blocks >= params.tiling.stacked_blocks)
      cute::prefetch_tma_descriptor(&params.tokens.whole);
    return params.weights.prefetch(work.origin.channel, work.first_block);
  }

  __device__ static auto weight_loader(const Params& params, const DecodeWork& work) {
    return typename Source::Loader(params.weights, work.origin.channel, params.tiling.channels);
  }

  __device__ static TokenLoader token_loader(const Params& params, const DecodeWork& work) {
    return {params.tokens, work.origin.token, params.tiling.tokens};
  }

  __device__ static void compute(const Params& params, const DecodeWork& work, int warp) {
    using Reader = typename Source::Reader;
    const DecodeTiling& tiling = params.tiling;
    MathRole role(params, warp);
    // A warp without rows of its own repeats the first one's work, which is dropped.
    const Reader reader(params.weights,
                        role.rows[0].used ? role.first_row + warp % 4 * kWarpRows : 0);
    for (MathRole::Row& row : role.rows) row.channel = Reader::channel_of(row.channel);
    Ring weights = weight_ring(params, role.k_group);
    const int first_token_row =
        (role.first_block - role.k_group * tiling.stacked_blocks) * tiling.tokens;
    StageTokens tokens(
        params.layout.tokens.codes - params.layout.weights.codes + first_token_row * kBlock,
        tiling.stacked_blocks * tiling.tokens);
    await_inputs();
    DecodeEpilogue<kColumns> epilogue(params, work, role, warp);

    Fragment<kColumns> totals{};
    // Larger batches cost registers, and are no faster.
    multiply_blocks<2>(totals, Dequantize{}, reader, weights, tokens, work.steps,
                       work.origin.channel + role.rows[0].channel);
    epilogue.run(totals);
  }
};

template <class Source>
Status launch_weight_only_decode(WeightOnlyDecodeParams<Source> params, const Rows& tokens,
                                 Device device, CUstream_st* stream) {
  QUANTERN_TRY(params.tokens.encode(tokens, params.tiling));
  return with_columns<Source::kFormat.max_decode_columns()>(params.tiling, [&]<int kColumns>() {
    return with_dequantizer<(kColumns <= kMaxScaledSumColumns),
                            Source::kFormat.kind == WeightKind::kAwq>(
        params.weights.layout, tokens.dtype, [&]<class Dequantize>(Dequantize) {
          return launch_decode<WeightOnlyOperands<Source, kColumns, Dequantize>>(params, device,
                                                                                 stream);
        });
  });
}

}  // namespace quantern
