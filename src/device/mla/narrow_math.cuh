// A math warp's steps through a piece of up to 16 rows. A tile's partial scores meet in shared
// memory, where each thread then weighs two. Barriers of all eight warps must precede
// `gather_scores` and `add_tile`.
#pragma once

#include "device/mla/warp_operands.cuh"

namespace quantern {

inline constexpr int kNarrowMathWarps = kLatentWidth / kPartWidth;

/// Math warp w weighs rows w and w + 8. Its lanes have [octet][pair of tokens][which of the rows].
struct alignas(16) NarrowExchange {
  /// From each warp to each, padded to spread over the banks. A warp's outputs leave through its
  /// own.
  float2 scores[kNarrowMathWarps][kNarrowMathWarps][kWarpSize + 8];
  uint32_t weights[kNarrowOctets / 2][kWarpSize][4];  ///< As mma takes them.
  RowEnd ends[kOctet][2];
  float factors[kOctet][2];
};

template <class T, bool kFp8>
class NarrowMath {
 public:
  using Operands = WarpOperands<T, kFp8>;
  using Latents = typename Operands::Latents;

  /// Waits for the inputs.
  __device__ NarrowMath(const MlaCall& call, const Pieces<kNarrowTile>& pieces, int warp)
      : call_(call),
        warp_(warp),
        rows_(pieces.rows()),
        operands_(call.problem, pieces.piece().sequence, rows_, warp),
        value_scale_(cache_scale(call.problem)),
        scale_(score_scale(call.problem) * value_scale_),
        limit_(pinned(pieces.piece().length.tokens -
                      call.problem.hidden_from(rows_.first + warp + lane_index() % 2 * kOctet) -
                      (lane_index() & -2))) {}

  __device__ void share_scores(NarrowExchange& exchange, SharedAddress stage) const {
    typename Operands::Scores scores = operands_.score(stage);
#pragma unroll
    for (int octet = 0; octet < kNarrowOctets; ++octet) {
      const float* const values = &scores.at(octet, 0, 0);
      *reinterpret_cast<float4*>(
          &exchange.scores[warp_][lane_index() / 4][octet * kOctet + lane_index() % 4 * 2]) = {
          values[0], values[1], values[2], values[3]};
    }
  }

  __device__ Latents load_latents(SharedAddress stage) const {
    return operands_.load_latents(stage);
  }

  __device__ float2 gather_scores(const NarrowExchange& exchange) const {
    float2 parts[kNarrowMathWarps];
#pragma unroll
    for (int warp = 0; warp < kNarrowMathWarps; ++warp)
      parts[warp] = exchange.scores[warp][warp_][lane_index()];
#pragma unroll
    for (int i = kNarrowMathWarps - 1; i > 0; --i) {
      float2& sum = parts[i & (i - 1)];
      sum = {sum.x + parts[i].x, sum.y + parts[i].y};
    }
    return parts[0];
  }

  /// Of the tile that starts at `token`.
  __device__ void weigh(NarrowExchange& exchange, float2 products, int token, bool is_last) {
    const int lane = lane_index();
    const int visible = limit_ - token;
    float scores[] = {fmaf(products.x, scale_, visible > 0 ? 0 : -kHiding),
                      fmaf(products.y, scale_, visible > 1 ? 0 : -kHiding)};
    const float factor = softmax_.template absorb<2>([&](int i) -> float& { return scores[i]; });
    exchange.weights[lane / 16][warp_ * 4 + lane / 2 % 4][lane / kOctet % 2 * 2 + lane % 2] =
        narrow_pair(scores[0], scores[1], kDTypeOf<typename Operands::Value>);
    if (lane < 2) exchange.factors[warp_][lane] = factor;
    if (!is_last) return;
    const RowEnd end = softmax_.finish(value_scale_);
    if (lane < 2) exchange.ends[warp_][lane] = end;
  }

  __device__ void add_tile(const NarrowExchange& exchange, const Latents& latents) {
    const auto factors = *reinterpret_cast<const float2*>(exchange.factors[lane_index() / 4]);
    uint4 weights[2];
    for (int step = 0; step < 2; ++step)
      weights[step] = *reinterpret_cast<const uint4*>(&exchange.weights[step][lane_index()]);
    totals_.scale_rows(factors);
    Operands::add(totals_, weights, latents);
  }

  __device__ void write(NarrowExchange& exchange) {
    Operands::write({call_, rows_}, totals_, warp_, exchange.ends[lane_index() / 4],
                    reinterpret_cast<PartStaging&>(exchange.scores[warp_]));
  }

 private:
  using Totals = typename Operands::Totals;

  const MlaCall& call_;
  int warp_;
  PieceRows rows_;
  Operands operands_;
  float value_scale_;
  float scale_;
  int limit_;  ///< The thread's own two scores of a tile are hidden from this token on.
  RunningSoftmax<typename Operands::Value, 2, kWarpSize> softmax_;
  Totals totals_{};
};

}  // namespace quantern
