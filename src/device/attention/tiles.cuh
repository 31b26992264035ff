// A warp's attention to its tiles of the cache, which go from global memory straight to mma.sync.
#pragma once

#include "attention/problem.h"
#include "device/running_softmax.cuh"
#include "device/vector.cuh"
#include "device/warp_mma.cuh"

namespace quantern {

inline constexpr int kTileTokens = 16;
inline constexpr int kTileHeads = 8;

/// Softmax-weighted values that have yet to be divided by `sum`. Scores are in powers of two.
template <int kCount>
struct Weighted {
  float base;  ///< Was subtracted from the scores.
  float sum;
  float totals[kCount];
};

/// Query heads are the first 8 rows of the products, so each quad of lanes works for one. A lane
/// reads 16 neighbouring bytes at a time. That is not mma's order of columns, but queries and keys
/// agree on it, and `save` undoes it for the values.
template <class T, int kWidth>
class CacheTiles {
  static constexpr int kKeyVectors = kWidth / (4 * kVector);
  static constexpr int kValueVectors = kWidth / (kTileHeads * kVector);

 public:
  /// Starts to load the tile at token `first`. The next are `step` tokens apart.
  __device__ CacheTiles(const AttentionProblem& problem, int sequence, int head, int length,
                        int first, int step)
      : key_stride_(problem.keys.strides[2]),
        value_stride_(problem.values.strides[2]),
        keys_at_(problem.keys.row(sequence, head, first + quad()) + member() * kVector),
        values_at_(problem.values.row(sequence, head, first + 2 * member()) + quad() * kVector),
        left_(length - first),
        step_(step) {
    load_keys();
    load_values();
  }

  /// `queries` are kTileHeads rows, `stride` apart.
  __device__ void attend(const uint16_t* queries, int stride, float scale) {
    while (left_ > 0) {
      float scores[4];
      score(queries + quad() * stride, scale, scores);
      left_ -= step_;
      keys_at_ += step_ * key_stride_;
      values_at_ += step_ * value_stride_;
      load_keys();
      accumulate(scores);
      load_values();
    }
  }

  /// To one result for each of the first `heads`.
  __device__ void save(Weighted<kWidth>* results, int heads) const {
    const float sum = softmax_.sum_of_weights();
    if (quad() >= heads) return;
    Weighted<kWidth>& result = results[quad()];
    if (member() == 0) result.base = softmax_.base(), result.sum = sum;
#pragma unroll
    for (int index = 0; index < kWidth / kTileHeads; ++index) {
      const int column = (index / kVector * kTileHeads + 2 * member()) * kVector + index % kVector;
      result.totals[column] = totals_[index][0];
      result.totals[column + kVector] = totals_[index][1];
    }
  }

 private:
  __device__ static int quad() { return lane_index() / 4; }
  __device__ static int member() { return lane_index() % 4; }
  /// Of the four tokens of which a lane has scores and values, past the first.
  __device__ static constexpr int token_offset(int index) { return index / 2 * 8 + index % 2; }

  __device__ static void multiply(float* sums, uint32_t left_low, uint32_t left_high,
                                  uint32_t right_low, uint32_t right_high) {
    float rows[4] = {sums[0], sums[1]};
    multiply_add<T>(rows, {left_low, 0, left_high, 0}, right_low, right_high);
    sums[0] = rows[0], sums[1] = rows[1];
  }

  /// Rows past the length may hold NaN, so they are not read.
  __device__ static Vector<T> load(const uint16_t* source, bool is_cached) {
    return reinterpret_bits<Vector<T>>(is_cached ? __ldcs(reinterpret_cast<const uint4*>(source))
                                                 : uint4{});
  }

  __device__ void load_keys() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kKeyVectors; ++i) {
        keys_[half][i] =
            load(keys_at_ + 8 * half * key_stride_ + 4 * kVector * i, 8 * half + quad() < left_);
      }
    }
  }

  __device__ void load_values() {
#pragma unroll
    for (int token = 0; token < 4; ++token) {
#pragma unroll
      for (int i = 0; i < kValueVectors; ++i) {
        values_[token][i] =
            load(values_at_ + token_offset(token) * value_stride_ + kTileHeads * kVector * i,
                 2 * member() + token_offset(token) < left_);
      }
    }
  }

  __device__ void score(const uint16_t* query, float scale, float (&scores)[4]) const {
    for (float& score : scores) score = 0;
#pragma unroll
    for (int i = 0; i < kKeyVectors; ++i) {
      const uint4 own = reinterpret_cast<const uint4*>(query)[4 * i + member()];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t* const key = keys_[half][i].words;
        multiply(scores + 2 * half, own.x, own.y, key[0], key[1]);
        multiply(scores + 2 * half, own.z, own.w, key[2], key[3]);
      }
    }
#pragma unroll
    for (int token = 0; token < 4; ++token)
      scores[token] =
          2 * member() + token_offset(token) < left_ ? scores[token] * scale : -INFINITY;
  }

  __device__ void accumulate(float (&scores)[4]) {
    const float factor = softmax_.template absorb<4>([&](int i) -> float& { return scores[i]; });
    const uint32_t low = narrow_pair(scores[0], scores[1], kDTypeOf<T>);
    const uint32_t high = narrow_pair(scores[2], scores[3], kDTypeOf<T>);
#pragma unroll
    for (int index = 0; index < kWidth / kTileHeads; ++index) {
      const auto of_tokens = [&](int first) {
        const int word = index % kVector / 2;
        return __byte_perm(values_[first][index / kVector].words[word],
                           values_[first + 1][index / kVector].words[word],
                           index % 2 == 0 ? 0x5410 : 0x7632);
      };
      for (float& total : totals_[index]) total *= factor;
      multiply(totals_[index], low, high, of_tokens(0), of_tokens(2));
    }
  }

  const int64_t& key_stride_;
  const int64_t& value_stride_;
  const uint16_t* keys_at_;
  const uint16_t* values_at_;
  int left_;  ///< The cached tokens from the loaded tile on.
  int step_;
  Vector<T> keys_[2][kKeyVectors];
  Vector<T> values_[4][kValueVectors];
  RunningSoftmax<T, 1, 4> softmax_;
  float totals_[kWidth / kTileHeads][2] = {};
};

}  // namespace quantern
