// FP8 and INT8 operands with scales by token and channel, and 16-bit ones, for the decode kernel.
#pragma once

#include "device/gemm/decode_epilogue.cuh"
#include "device/gemm/scaled/mainloop.cuh"
#include "device/gemm/scaled/token_quantizer.cuh"

namespace quantern {

/// Like PlainSums.
template <class Code, int kColumns>
class ScaledSums {
 public:
  using Sum = SumOf<Code>;
  static constexpr bool kMayBeWide = false;

  __device__ explicit ScaledSums(const TotalScales& scales) : scales_(scales) {}

  /// `token(i)` gives the i-th of the tile.
  template <class TokenOf>
  __device__ void load_tokens(TokenOf token) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) tokens_[i] = token(fragment_column(i / 2, i % 2));
  }

  __device__ void enter(int channel) { channel_ = scales_.channel(channel); }

  __device__ float finish(float sum, int patch, int odd) const {
    const TotalScales::Token token = tokens_[2 * patch + odd];
    if constexpr (std::is_integral_v<Sum>)
      sum = centered(__float_as_int(sum), token.zero_point, channel_.weight_sum);
    return scaled(sum, token.scale, channel_.scale);
  }

 private:
  const TotalScales& scales_;
  TotalScales::Token tokens_[kColumns / 4];
  TotalScales::Channel channel_;
};

template <class Code, int kColumns, bool kQuantizes, bool kSerial>
struct ScaledOperands : DirectOperands<TotalScales, kColumns, kQuantizes> {
  __device__ static void compute(const ScaledDecodeParams& params, const DecodeWork& work,
                                 int warp) {
    const MathRole role(params, warp);
    DecodeStages<kQuantizes, kSerial> stages(params, role);
    auto epilogue = await_tokens(params, work, role, warp);
    Fragment<kColumns> totals{};
    sum_blocks<Code>(totals, stages, stages.turns(params, work));
    epilogue.run(totals);
  }

 private:
  /// The epilogue's loads start behind the wait, and hide behind those of the tokens.
  __device__ static auto await_tokens(const ScaledDecodeParams& params, const DecodeWork& work,
                                      const MathRole& role, int warp) {
    using Sums = ScaledSums<Code, kColumns>;
    if constexpr (kKindOf<Code> == WeightKind::k16Bit) {
      await_inputs();
      return DecodeEpilogue<kColumns, PlainSums<true>>(params, work, role, warp);
    } else {
      if (const int channel = work.origin.channel + threadIdx.x;
          threadIdx.x < params.tiling.channels && channel < params.out.channels) {
        prefetch_to_l2(&params.scales.channels[channel]);
      }
      if constexpr (kQuantizes) {
        TokenQuantizer<kKindOf<Code> == WeightKind::kFp8> quantizer(params, work);
        await_inputs();
        quantizer.start();
        DecodeEpilogue<kColumns, Sums> epilogue(params, work, role, warp, Sums(params.scales));
        quantizer.finish();
        epilogue.sums().load_tokens([&](int token) { return quantizer.token(token); });
        return epilogue;
      } else {
        await_inputs();
        DecodeEpilogue<kColumns, Sums> epilogue(params, work, role, warp, Sums(params.scales));
        epilogue.sums().load_tokens([&](int token) {
          return params.scales.token(min(work.origin.token + token, params.out.tokens - 1));
        });
        return epilogue;
      }
    }
  }
};

}  // namespace quantern
