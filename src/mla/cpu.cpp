#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "mla/backends.h"
#include "numerics/formats.h"

namespace quantern {
namespace {

using Entry = std::array<float, kEntryWidth>;

/// The rows that share each decoded entry.
constexpr int kRowsAtOnce = 16;

Entry query_of(const MlaProblem& problem, int sequence, int row) {
  Entry values;
  for (int column = 0; column < kEntryWidth; ++column) {
    const Queries& part = column < kLatentWidth ? problem.q_nope : problem.q_pe;
    values[column] = read_float(problem.query(part, sequence, row), problem.dtype,
                                column % kLatentWidth * part.strides[3]);
  }
  return values;
}

Entry cached(const PagedCache& cache, DType dtype, int page, int token) {
  const uint8_t* const stored = cache.entry(page, token);
  Entry values;
  for (int column = 0; column < kEntryWidth; ++column) {
    values[column] = cache.fp8() ? Float8E4M3::decode(stored[column]) * *cache.scale
                                 : read_float(stored, dtype, column);
  }
  return values;
}

/// One row's softmax, a token at a time. Doubles keep a million terms accurate.
class RunningAttention {
 public:
  explicit RunningAttention(const Entry& query) : query_(query) {}

  void add(const Entry& entry, float softmax_scale) {
    double score = 0;
#pragma omp simd reduction(+ : score)
    for (int column = 0; column < kEntryWidth; ++column)
      score += double{query_[column]} * entry[column];
    score *= softmax_scale;
    if (score > peak_) {
      const double factor = std::exp(peak_ - score);
      for (double& value : values_) value *= factor;
      sum_ *= factor;
      peak_ = score;
    }
    const double weight = std::exp(score - peak_);
    sum_ += weight;
    for (int column = 0; column < kLatentWidth; ++column) values_[column] += weight * entry[column];
  }

  void poison() { sum_ = std::numeric_limits<double>::quiet_NaN(); }

  void write(const MlaProblem& problem, int row) const {
    for (int column = 0; column < kLatentWidth; ++column) {
      const double value = values_[column] * (sum_ == 0 ? 0 : 1 / sum_);
      problem.out(row, column) = encode_16bit(static_cast<float>(value), problem.dtype);
    }
    if (problem.lse != nullptr) problem.lse[row] = static_cast<float>(peak_ + std::log(sum_));
  }

 private:
  Entry query_;
  double peak_ = std::numeric_limits<double>::lowest();
  double sum_ = 0;
  std::array<double, kLatentWidth> values_{};
};

void attend_rows(const MlaProblem& problem, int sequence, int first_row) {
  const int count = std::min(problem.rows - first_row, kRowsAtOnce);
  const int origin = sequence * problem.rows + first_row;
  std::vector<RunningAttention> rows;
  rows.reserve(count);
  for (int row = 0; row < count; ++row)
    rows.emplace_back(query_of(problem, sequence, first_row + row));

  const SequenceLength length = problem.length(sequence);
  for (int token = 0; token < length.tokens; ++token) {
    const int page = problem.page(sequence, length, token);
    if (!problem.cache.has(page)) {
      for (RunningAttention& row : rows) row.poison();
      break;
    }
    const Entry entry = cached(problem.cache, problem.dtype, page, token);
    for (int row = 0; row < count; ++row) {
      if (token < length.tokens - problem.hidden_from(first_row + row))
        rows[row].add(entry, problem.softmax_scale);
    }
  }
  for (int row = 0; row < count; ++row) rows[row].write(problem, origin + row);
}

}  // namespace

void attend_on_cpu(const MlaProblem& problem) {
  const int groups = ceil_div(problem.rows, kRowsAtOnce);
#pragma omp parallel for schedule(dynamic)
  for (int task = 0; task < problem.sequences * groups; ++task)
    attend_rows(problem, task / groups, task % groups * kRowsAtOnce);
}

void write_on_cpu(const CacheWriteProblem& problem) {
  for (int token = 0; token < problem.latent.count; ++token) {
    uint8_t* const entry = problem.entry_of(token);
    if (entry == nullptr) continue;
    for (int column = 0; column < kEntryWidth; ++column) {
      const float value = value_at(column < kLatentWidth ? problem.latent : problem.rope, token,
                                   column % kLatentWidth);
      if (problem.cache.fp8()) {
        entry[column] = Float8E4M3::encode(value / *problem.cache.scale);
      } else {
        write_float(entry, problem.latent.dtype, column, value);
      }
    }
  }
}

}  // namespace quantern
