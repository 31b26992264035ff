// More than 16 rows on cards without wgmma. Two or four warps share each 16, and divide the columns
// of their queries and outputs, which take up to 200 registers. They swap their partial scores and
// then weigh all of them alike, so the weights never leave registers.
#pragma once

#include "device/mla/portable/stages.cuh"

namespace quantern {

template <class T, bool kFp8, int kRows>
class PortableWideMla {
  static constexpr int kSharers = kPortableMlaWarps / (kRows / kNarrowTile.rows);
  static constexpr int kParts = kLatentWidth / kPartWidth / kSharers;
  using Operands = WarpOperands<T, kFp8, kParts>;
  using Scores = typename Operands::Scores;
  using Softmax = RunningSoftmax<typename Operands::Value, 1, 4>;

  struct alignas(16) OctetScores {
    float at[4];
  };
  union Mailbox {
    OctetScores scores[Scores::kOctets][kWarpSize];
    PartStaging staging;
  };

 public:
  static constexpr MlaTile kTile = portable_tile(kRows);
  using Stages = PortableStages<kTile, kFp8, Mailbox[kPortableMlaWarps]>;

  __device__ static void attend(const DecodeParams& params, const Pieces<kTile>& pieces) {
    const int warp = warp_index();
    Stages stages(params, pieces, warp);
#pragma unroll 1
    for (int stage = 1; stage < Stages::kCount; ++stage) stages.load();
    PortableWideMla math(params, pieces, warp);
#pragma unroll 1
    for (int token = pieces.first_token(); token < pieces.end_token(); token += kTile.tokens) {
      cute::cp_async_wait<Stages::kCount - 2>();
      __syncthreads();  // This stage has landed, and all warps have left the one before.
      stages.load();
      if (math.rows_.count > 0)
        math.add_tile(Stages::of(token), pieces.piece().length.tokens - token);
    }
    __syncthreads();  // The mailboxes and the stages are free.
    math.write();
  }

 private:
  __device__ PortableWideMla(const MlaCall& call, const Pieces<kTile>& pieces, int warp)
      : call_(call),
        warp_(warp),
        rows_(pieces.rows().after(warp / kSharers * kNarrowTile.rows)),
        operands_(call.problem, pieces.piece().sequence, rows_, first_part()),
        scale_(score_scale(call.problem) * cache_scale(call.problem)) {}

  __device__ int first_part() const { return warp_ % kSharers * kParts; }

  /// All get the same bits, since they add in pairs and a sum of two has no order.
  __device__ void add_sharers(Scores& scores) const {
#pragma unroll
    for (int octet = 0; octet < Scores::kOctets; ++octet) {
      const float* const own = &scores.at(octet, 0, 0);
      Stages::head()[warp_].scores[octet][lane_index()] = {{own[0], own[1], own[2], own[3]}};
    }
    __barrier_sync_count(1 + warp_ / kSharers, kSharers * kWarpSize);
#pragma unroll
    for (int octet = 0; octet < Scores::kOctets; ++octet) {
      const auto of = [&](int other) {
        return Stages::head()[warp_ ^ other % kSharers].scores[octet][lane_index()];
      };
      const OctetScores others[] = {of(1), of(2), of(3)};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& score = scores.values[4 * octet + i];
        score = __fadd_rn(score, others[0].at[i]);
        if constexpr (kSharers == 4) score += others[1].at[i] + others[2].at[i];
        score *= scale_;
      }
    }
  }

  __device__ void add_tile(SharedAddress stage, int tokens_left) {
    Scores scores = operands_.score(stage);
    add_sharers(scores);
    if (tokens_left - call_.problem.hidden < kTile.tokens)
      hide_unseen(scores, call_.problem, rows_.first + Operands::row_of(0), tokens_left);
    const auto absorb = [&](int half) {
      return softmax_[half].template absorb<2 * Scores::kOctets>(
          [&](int i) -> float& { return scores.at(i / 2, half, i % 2); });
    };
    const float2 factors{absorb(0), absorb(1)};
    const auto weights_of = [&](int step) {
      return reinterpret_bits<uint4>(make_vector<typename Operands::Value>(
          [&](int i) { return scores.values[step * kVector + i]; }));
    };
    const uint4 weights[] = {weights_of(0), weights_of(1)};
    if (__any_sync(~0U, factors.x != 1 || factors.y != 1)) {
#pragma unroll
      for (auto& totals : totals_) totals.scale_rows(factors);
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      Operands::add(totals_[part], weights, operands_.load_latents(stage, part));
  }

  __device__ void write() {
    const float value_scale = cache_scale(call_.problem);
    const RowEnd ends[] = {softmax_[0].finish(value_scale), softmax_[1].finish(value_scale)};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Operands::write({call_, rows_}, totals_[part], first_part() + part, ends,
                      Stages::head()[warp_].staging);
    }
  }

  const MlaCall& call_;
  int warp_;
  PieceRows rows_;  ///< A warp may have none.
  Operands operands_;
  float scale_;
  Softmax softmax_[2];
  typename Operands::Totals totals_[kParts] = {};
};

}  // namespace quantern
