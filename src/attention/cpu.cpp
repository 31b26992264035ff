#include <array>
#include <cmath>

#include "attention/backends.h"
#include "numerics/formats.h"
#include "numerics/running_attention.h"

namespace quantern {
namespace {

template <int kWidth>
class CpuAttention {
 public:
  CpuAttention(const AttentionProblem& problem, int sequence, int head)
      : problem_(problem),
        sequence_(sequence),
        head_(head),
        length_(problem.lengths(0, sequence)) {}

  void append() const {
    if (!problem_.has_room(length_)) return;
    std::ranges::copy(prepared(problem_.k, head_, problem_.k_norm),
                      problem_.keys.row(sequence_, head_, length_));
    uint16_t* const value = problem_.values.row(sequence_, head_, length_);
    for (int column = 0; column < kWidth; ++column)
      value[column] = problem_.v.at(sequence_, head_, column);
  }

  void attend(int query_head) const {
    RunningAttention<kWidth, kWidth> attention(
        widened(prepared(problem_.q, query_head, problem_.q_norm).data()));
    if (!problem_.has_room(length_)) attention.poison();
    for (int token = 0; token <= length_ && problem_.has_room(length_); ++token) {
      attention.add(widened(problem_.keys.row(sequence_, head_, token)),
                    widened(problem_.values.row(sequence_, head_, token)), problem_.softmax_scale);
    }
    uint16_t* const result = problem_.result(sequence_, query_head);
    for (int column = 0; column < kWidth; ++column)
      result[column] = encode_16bit(attention.value(column), problem_.dtype);
  }

 private:
  [[nodiscard]] float widened(uint16_t code) const {
    return problem_.dtype == DType::kFloat16 ? Float16::decode(code) : BFloat16::decode(code);
  }

  [[nodiscard]] std::array<float, kWidth> widened(const uint16_t* row) const {
    std::array<float, kWidth> values;
    for (int column = 0; column < kWidth; ++column) values[column] = widened(row[column]);
    return values;
  }

  [[nodiscard]] std::array<uint16_t, kWidth> prepared(const Heads& heads, int head,
                                                      const Rows& norm) const {
    float values[kWidth];
    float squares = 0;
    for (int column = 0; column < kWidth; ++column) {
      values[column] = widened(heads.at(sequence_, head, column));
      squares += values[column] * values[column];
    }
    if (norm.present()) {
      const float factor = 1 / std::sqrt(squares / kWidth + problem_.eps);
      for (int column = 0; column < kWidth; ++column)
        values[column] *= factor * value_at(norm, 0, column);
    }
    std::array<uint16_t, kWidth> codes;
    for (int column = 0; column < kWidth; ++column) {
      codes[column] =
          encode_16bit(rotated(values, column, value_at(problem_.cos, sequence_, column),
                               value_at(problem_.sin, sequence_, column)),
                       problem_.dtype);
    }
    return codes;
  }

  const AttentionProblem& problem_;
  int sequence_;
  int head_;
  int length_;
};

template <int kWidth>
void attend_with_width(const AttentionProblem& problem) {
#pragma omp parallel for schedule(dynamic)
  for (int task = 0; task < problem.sequences * problem.cache_heads; ++task) {
    const int head = task % problem.cache_heads;
    const CpuAttention<kWidth> attention(problem, task / problem.cache_heads, head);
    attention.append();
    for (int member = 0; member < problem.group; ++member)
      attention.attend(head * problem.group + member);
  }
}

}  // namespace

void attend_on_cpu(const AttentionProblem& problem) {
  with_head_width(problem.width, [&]<int kWidth>() { attend_with_width<kWidth>(problem); });
}

}  // namespace quantern
