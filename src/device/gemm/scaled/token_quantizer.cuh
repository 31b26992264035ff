// Quantizes the decode kernel's resident tokens, each under one scale: its own, or a static one.
#pragma once

#include "device/gemm/direct/decode.cuh"
#include "device/gemm/direct/resident_tokens.cuh"

namespace quantern {

using ScaledDecodeParams = DirectDecodeParams<TotalScales>;

/// All math threads use one together.
template <bool kFp8>
class TokenQuantizer {
 public:
  __device__ TokenQuantizer(const ScaledDecodeParams& params, const DecodeWork& work)
      : params_(params), tokens_(params, work, params.x, 0) {
    if (threadIdx.x < kMaxQuantizedTokens) record(threadIdx.x) = {};
    sync_math_threads(params);
  }

  __device__ void start() {
    tokens_.start();
    if (is_static()) given_ = params_.scales.token(0);
  }

  /// Ends with a barrier, after which the codes and each `token` are ready.
  __device__ void finish() {
    const Coding coding =
        is_static() ? Coding{Division(given_.scale), given_.zero_point} : find_coding();
    const TotalScales::Token own{coding.by_scale.divisor(), coding.zero_point};
    if (tokens_.row() == tokens_.token() && tokens_.plane() == 0)
      record(tokens_.token()).token = own;
    const bool regular = !is_static() || can_encode(own.scale, own.zero_point);
    tokens_.finish([&](const auto& chunk, int /*row*/, bool inside) -> Chunk<uint8_t> {
      if (regular)
        return {{encode<kWidest>(chunk.vectors[0], coding, true),
                 encode<kWidest>(chunk.vectors[1], coding, true)}};
      if (!inside) return {};  // Under a scale of zero, the padding would become NaN.
      const auto given = [&](int) { return own; };
      return {{encode_slowly(chunk.vectors[0], kFp8, given),
               encode_slowly(chunk.vectors[1], kFp8, given)}};
    });
    sync_math_threads(params_);
  }

  __device__ TotalScales::Token token(int index) const {
    return record(min(index, kMaxQuantizedTokens - 1)).token;
  }

 private:
  static constexpr CodeFormat kSymmetric = kFp8 ? CodeFormat::kFp8 : CodeFormat::kInt8;
  static constexpr CodeFormat kWidest = kFp8 ? CodeFormat::kFp8 : CodeFormat::kInt8WithZeroPoint;

  struct Record {
    Extent extent;
    TotalScales::Token token;
  };
  static_assert(sizeof(Record) == kTokenRecordBytes);

  __device__ Record& record(int token) const {
    return shared_at<Record>(shared_address(params_.layout.token_scales))[token];
  }
  __device__ bool is_static() const { return params_.scales.tokens.present(); }

  __device__ Coding find_coding() const {
    if (!kFp8 && params_.scales.weight_sums.present()) return find_coding<kWidest>();
    return find_coding<kSymmetric>();
  }

  template <CodeFormat kFormat>
  __device__ Coding find_coding() const {
    Extent extent;
    tokens_.survey([&](const auto& chunk) {
      const Extent part = extent_of<kFormat, 2>(chunk.vectors);
      extent = {max(extent.above, part.above), max(extent.below, part.below)};
    });
    extent = reduced<kFormat>(extent,
                              [](uint32_t side) { return max_over_lanes(side, kChunksPerBlock); });
    Extent& whole = record(tokens_.token()).extent;
    if (tokens_.plane() == 0) {
      atomicMax(&whole.above, extent.above);
      if (kFormat == CodeFormat::kInt8WithZeroPoint) atomicMax(&whole.below, extent.below);
    }
    sync_math_threads(params_);
    return coding_of(whole, kFormat, false);
  }

  const ScaledDecodeParams& params_;
  ResidentTokens tokens_;
  TotalScales::Token given_;
};

}  // namespace quantern
