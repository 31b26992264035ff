// The new token's heads. A warp holds one, each lane every 32nd column.
#pragma once

#include "attention/problem.h"
#include "device/overlap.cuh"
#include "device/vector.cuh"

namespace quantern {

template <class T, int kWidth>
class NewToken {
 public:
  static constexpr int kColumns = kWidth / kWarpSize;
  using Head = float[kColumns];

  Head query;
  Head key;
  Head value;

  /// Waits for the inputs. The query and the key end up rounded to T.
  __device__ NewToken(const AttentionProblem& problem, int sequence, int query_head, int head) {
    Head q_norm, k_norm, cos, sin;
    if (problem.q_norm.present()) load(q_norm, problem.q_norm, 0);
    if (problem.k_norm.present()) load(k_norm, problem.k_norm, 0);
    await_inputs();
    load(query, problem.q, sequence, query_head);
    load(key, problem.k, sequence, head);
    load(value, problem.v, sequence, head);
    load(cos, problem.cos, sequence);
    load(sin, problem.sin, sequence);
    if (problem.q_norm.present()) normalize(query, q_norm, problem.eps);
    if (problem.k_norm.present()) normalize(key, k_norm, problem.eps);
    rotate(query, cos, sin);
    rotate(key, cos, sin);
  }

  __device__ static float dot(const Head& first, const Head& second) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) sum += first[i] * second[i];
    return over_lanes(sum, 1, kWarpSize, [](float left, float right) { return left + right; });
  }

  __device__ static void store(uint16_t* row, const Head& head) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) row[column(i)] = narrow_pair(head[i], 0, kDTypeOf<T>);
  }

  __device__ static int column(int i) { return i * kWarpSize + lane_index(); }

 private:
  __device__ static void load(Head& head, const Rows& rows, int row) {
    load_strided_floats(head, rows, row, lane_index(), kWarpSize, 0);
  }

  __device__ static void load(Head& head, const Heads& heads, int sequence, int index) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      head[i] = widen(heads.at(sequence, index, column(i)), kDTypeOf<T>);
  }

  __device__ static void normalize(Head& head, const Head& weight, float eps) {
    const float factor = rsqrtf(dot(head, head) / kWidth + eps);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) head[i] *= factor * weight[i];
  }

  __device__ static void rotate(Head& head, const Head& cos, const Head& sin) {
    uint16_t codes[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      codes[i] = narrow_pair(rotated(head, i, cos[i], sin[i]), 0, kDTypeOf<T>);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) head[i] = widen(codes[i], kDTypeOf<T>);
  }
};

}  // namespace quantern
