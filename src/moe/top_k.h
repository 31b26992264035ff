// The rules of TopK, for both backends.
#pragma once

#include <cmath>

#include "numerics/scale.h"
#include "quantern/moe.h"
#include "runtime/rows.h"

namespace quantern {

/// Orders like the floats, with NaN on top so that it reaches the weights. Zero is below them all.
QUANTERN_HOST_DEVICE uint32_t rank_of(float value) {
  constexpr uint32_t kSign = 1U << 31U;
  if (std::isnan(value)) return ~0U;
  return value < 0 ? kSign - magnitude_bits(value) : kSign + magnitude_bits(value);
}

struct TopKProblem {
  Rows logits;
  Rows bias;
  Rows weights;
  Rows ids;
  Scoring scoring = Scoring::kSoftmax;
  int groups = 1;
  int top_groups = 1;
  int group_size = 0;
  bool renormalize = false;
  float scale = 1;

  /// `peak` is the token's largest logit, and `total` its sum of exp(logit - peak).
  [[nodiscard]] QUANTERN_HOST_DEVICE float score(float logit, float peak, float total) const {
    return scoring == Scoring::kSoftmax ? expf(logit - peak) / total : 1 / (1 + expf(-logit));
  }

  /// `merits` are what experts are chosen by: scores plus the bias, or without one the logits,
  /// which tell apart what rounds to the same score.
  [[nodiscard]] QUANTERN_HOST_DEVICE uint32_t group_rank(const float* merits, int group) const {
    float best = -INFINITY;
    float second = -INFINITY;
    bool spoiled = false;
    for (int i = 0; i < group_size; ++i) {
      const float merit = merits[group * group_size + i];
      spoiled |= std::isnan(merit);
      second = fmaxf(second, fminf(best, merit));
      best = fmaxf(best, merit);
    }
    if (spoiled) return rank_of(NAN);
    return rank_of(bias.present() && group_size > 1 ? best + second : best);
  }

  /// `sum` is that of the chosen scores, which may all be zero.
  [[nodiscard]] QUANTERN_HOST_DEVICE float weight(float score, float sum) const {
    return (renormalize ? score / (sum + 1e-20F) : score) * scale;
  }
};

}  // namespace quantern
