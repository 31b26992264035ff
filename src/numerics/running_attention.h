#pragma once

#include <array>
#include <cmath>
#include <limits>

namespace quantern {

/// One query's attention on the CPU, a token at a time. Doubles keep a million terms accurate. A
/// token's value is the first kValueWidth columns of a row like its key.
template <int kKeyWidth, int kValueWidth>
class RunningAttention {
 public:
  using Row = std::array<float, kKeyWidth>;

  explicit RunningAttention(const Row& query) : query_(query) {}

  void add(const Row& key, const Row& value, float softmax_scale) {
    double score = 0;
#pragma omp simd reduction(+ : score)
    for (int column = 0; column < kKeyWidth; ++column)
      score += double{query_[column]} * key[column];
    score *= softmax_scale;
    if (score > peak_) {
      const double factor = std::exp(peak_ - score);
      for (double& total : totals_) total *= factor;
      sum_ *= factor;
      peak_ = score;
    }
    const double weight = std::exp(score - peak_);
    sum_ += weight;
    for (int column = 0; column < kValueWidth; ++column) totals_[column] += weight * value[column];
  }

  void poison() { sum_ = std::numeric_limits<double>::quiet_NaN(); }

  [[nodiscard]] float value(int column) const {
    return static_cast<float>(totals_[column] * (sum_ == 0 ? 0 : 1 / sum_));
  }
  [[nodiscard]] float lse() const { return static_cast<float>(peak_ + std::log(sum_)); }

 private:
  Row query_;
  double peak_ = std::numeric_limits<double>::lowest();
  double sum_ = 0;
  std::array<double, kValueWidth> totals_{};
};

}  // namespace quantern
