#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "gemm/backends.h"
#include "moe/backends.h"
#include "numerics/activation.h"
#include "numerics/formats.h"

namespace quantern {
namespace {

/// Indices by falling rank, and rising among equals.
std::vector<int> by_rank(const std::vector<uint32_t>& ranks) {
  std::vector<int> order(ranks.size());
  std::ranges::iota(order, 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int index) { return ranks[index]; });
  return order;
}

void route_token(const TopKProblem& problem, int token) {
  const int experts = problem.logits.width;
  std::vector<float> merits(experts);
  for (int expert = 0; expert < experts; ++expert)
    merits[expert] = value_at(problem.logits, token, expert);
  const float peak = std::ranges::max(merits);
  float total = 0;
  for (const float logit : merits) total += std::exp(logit - peak);

  std::vector<float> scores(experts);
  std::vector<uint32_t> ranks(experts);
  for (int expert = 0; expert < experts; ++expert) {
    scores[expert] = problem.score(merits[expert], peak, total);
    if (problem.bias.present()) merits[expert] = scores[expert] + value_at(problem.bias, 0, expert);
    ranks[expert] = rank_of(merits[expert]);
  }
  std::vector<uint32_t> group_ranks(problem.groups);
  for (int group = 0; group < problem.groups; ++group)
    group_ranks[group] = problem.group_rank(merits.data(), group);
  const std::vector<int> groups = by_rank(group_ranks);
  for (const int group : std::span(groups).subspan(problem.top_groups)) {
    std::fill_n(ranks.begin() + ptrdiff_t{group} * problem.group_size, problem.group_size, 0);
  }

  std::vector<int> chosen = by_rank(ranks);
  chosen.resize(problem.ids.width);
  float sum = 0;
  for (const int expert : chosen) sum += scores[expert];
  for (int slot = 0; slot < problem.ids.width; ++slot) {
    problem.ids.at<int32_t>(token, slot) = chosen[slot];
    problem.weights.at<float>(token, slot) = problem.weight(scores[chosen[slot]], sum);
  }
}

/// The rows of some pairs, side by side, as the dense GEMMs take them.
class GatheredRows {
 public:
  GatheredRows(const Rows& rows, int first_column, std::span<const int> pairs,
               Divisor by_pairs_per_row)
      : width_(rows.width - first_column), count_(std::ssize(pairs)), dtype_(rows.dtype) {
    const int element = size_in_bytes(dtype_);
    bytes_.reserve(count_ * width_ * element);
    for (const int pair : pairs) {
      const int64_t start = rows.offset(by_pairs_per_row.divide(pair));
      for (int column = first_column; column < rows.width; ++column) {
        const auto* value = static_cast<const uint8_t*>(rows.data) +
                            (start + column * rows.column_stride) * element;
        bytes_.insert(bytes_.end(), value, value + element);
      }
    }
  }

  Rows rows() { return rows_of(contiguous_view(bytes_.data(), dtype_, {count_, width_})); }

 private:
  int64_t width_;
  int64_t count_;
  DType dtype_;
  std::vector<uint8_t> bytes_;
};

std::vector<uint16_t> multiply_part(const ExpertGemm& gemm, int expert, int part,
                                    const Rows& tokens, const Rows& token_scales) {
  const ExpertWeights& weights = gemm.weights;
  std::vector<uint16_t> values(int64_t{tokens.count} * weights.channels);
  const GemmOutput out{.values = {values.data(), weights.channels, 1},
                       .dtype = gemm.dtype,
                       .tokens = tokens.count,
                       .channels = weights.channels};
  uint8_t* const start = weights.codes + weights.start(expert, part);
  if (weights.packed()) {
    gemm_on_cpu(WeightOnlyProblem{tokens, {weights.layout, start}, out});
    return values;
  }
  TensorView codes = contiguous_view(start, DType::kFloat8E4M3, {weights.channels, weights.width});
  codes.strides[0] = weights.row_stride;
  const Matrix<const float> scales = weights.scales_of(expert, part);
  const Matrix<const float> given = token_scales.matrix<const float>();
  if (weights.per_channel()) {
    const TotalScales totals{.tokens = {given.data, given.row_stride},
                             .channels = {scales.data, scales.row_stride}};
    gemm_on_cpu(ScaledProblem{tokens, rows_of(codes), totals, out});
  } else {
    const BlockFp8Scales blocks{.weights = {scales}, .tokens = {given}};
    gemm_on_cpu(
        BlockFp8Problem{tokens, rows_of(codes), blocks, out, weights.n_offset, weights.k_offset});
  }
  return values;
}

void multiply_expert(const ExpertGemm& gemm, int expert, std::span<const int> pairs) {
  const ExpertWeights& weights = gemm.weights;
  GatheredRows tokens(gemm.tokens, weights.k_offset, pairs, gemm.by_pairs_per_row);
  GatheredRows scales(gemm.token_scales, 0, pairs, gemm.by_pairs_per_row);
  std::vector<uint16_t> values = multiply_part(gemm, expert, 0, tokens.rows(), scales.rows());
  if (weights.gated()) {
    const std::vector<uint16_t> up = multiply_part(gemm, expert, 1, tokens.rows(), scales.rows());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const float gate = activate<Activation::kSilu>(read_float(values.data(), gemm.dtype, i));
      values[i] = encode_16bit(round_to(gemm.dtype, gate) * read_float(up.data(), gemm.dtype, i),
                               gemm.dtype);
    }
  }
  const uint16_t* row = values.data();
  for (const int pair : pairs) {
    uint16_t* const target =
        std::fill_n(reinterpret_cast<uint16_t*>(&gemm.out(pair, 0)), weights.n_offset, 0);
    std::copy_n(row, weights.channels, target);
    row += weights.channels;
  }
}

}  // namespace

void top_k_on_cpu(const TopKProblem& problem) {
#pragma omp parallel for
  for (int token = 0; token < problem.logits.count; ++token) route_token(problem, token);
}

void gemm_on_cpu(const ExpertGemm& gemm) {
  std::vector<std::vector<int>> pairs_of(gemm.routing.experts);
  for (int pair = 0; pair < gemm.routing.pairs; ++pair) {
    if (const int expert = gemm.routing.expert(pair); expert != kNoExpert)
      pairs_of[expert].push_back(pair);
  }
  for (int expert = 0; expert < gemm.routing.experts; ++expert) {
    if (!pairs_of[expert].empty()) multiply_expert(gemm, expert, pairs_of[expert]);
  }
}

void combine_on_cpu(const Routing& routing, const Combination& combination) {
#pragma omp parallel for
  for (int token = 0; token < combination.tokens; ++token) {
    std::vector<float> sums(combination.channels);
    for (int slot = 0; slot < routing.slots; ++slot) {
      const int pair = token * routing.slots + slot;
      if (routing.expert(pair) == kNoExpert) continue;
      const float weight =
          slot < combination.weights.width ? value_at(combination.weights, token, slot) : 1;
      for (int channel = 0; channel < combination.channels; ++channel) {
        sums[channel] +=
            weight * read_float(&combination.pair_values(pair, 0), combination.dtype, channel);
      }
    }
    for (int channel = 0; channel < combination.channels; ++channel) {
      combination.out(token, channel) = encode_16bit(sums[channel], combination.dtype);
    }
  }
}

}  // namespace quantern
