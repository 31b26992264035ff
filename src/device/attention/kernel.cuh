// The attention step. A cluster takes up to 8 query heads that share a head of the cache, and deals
// that head's tiles to its warps. Each query head has a warp in every CTA, which prepares it and
// merges the CTA's results for it; in one CTA that warp also merges the cluster's.
#pragma once

#include <cfloat>
#include <numbers>

#include "device/attention/new_token.cuh"
#include "device/attention/tiles.cuh"
#include "device/cluster.cuh"
#include "runtime/device.h"

namespace quantern {

inline constexpr int kAttentionWarps = kTileHeads;

struct AttentionParams {
  Overlap overlap;
  int splits = 1;  ///< The CTAs of a cluster: a power of two.
  AttentionProblem problem;
};

template <int kWidth>
struct AttentionMemory {
  /// Half a row of banks apart, since two heads are read at once.
  static constexpr int kQueryStride = kWidth + 4 * kVector;

  alignas(16) uint16_t queries[kTileHeads][kQueryStride];
  Weighted<kWidth> of_new_token[kTileHeads];
  Weighted<kWidth> of_ctas[kMaxClusterSize];
  Weighted<kWidth> of_warps[kAttentionWarps][kTileHeads];
};

/// A lane's columns of the merge of `count` results, which `part(index)` gives.
template <int kWidth, int kMaxCount, class Part>
__device__ __forceinline__ auto merged(int count, Part part) {
  Weighted<kWidth / kWarpSize> whole{-FLT_MAX};
#pragma unroll
  for (int index = 0; index < kMaxCount; ++index) {
    if (index < count) whole.base = fmaxf(whole.base, part(index).base);
  }
#pragma unroll
  for (int index = 0; index < kMaxCount; ++index) {
    if (index >= count) break;
    const float factor = approximate_exp2(part(index).base - whole.base);
    whole.sum += factor * part(index).sum;
#pragma unroll
    for (int i = 0; i < kWidth / kWarpSize; ++i)
      whole.totals[i] += factor * part(index).totals[i * kWarpSize + lane_index()];
  }
  return whole;
}

template <int kWidth>
__device__ __forceinline__ void publish(Weighted<kWidth>& target, float base, float sum,
                                        const float (&totals)[kWidth / kWarpSize]) {
  if (lane_index() == 0) target.base = base, target.sum = sum;
#pragma unroll
  for (int i = 0; i < kWidth / kWarpSize; ++i)
    target.totals[i * kWarpSize + lane_index()] = totals[i];
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kAttentionWarps* kWarpSize)
    attention_step(const __grid_constant__ AttentionParams params) {
  using Token = NewToken<T, kWidth>;
  using Result = Weighted<kWidth>;
  const AttentionProblem& problem = params.problem;
  auto& memory = *reinterpret_cast<AttentionMemory<kWidth>*>(shared_base());
  const int splits = params.splits;
  const int rank = blockIdx.x & (splits - 1);
  const int sequence = blockIdx.x >> log2_of(splits);
  const int head = blockIdx.y;
  const int first_member = blockIdx.z * kTileHeads;
  const int heads = min(problem.group - first_member, kTileHeads);
  const int warp = warp_index();
  // Spare warps repeat the last head, so that all rows of the products are finite.
  const int query_head = head * problem.group + first_member + min(warp, heads - 1);
  const float scale = problem.softmax_scale * std::numbers::log2e_v<float>;

  arrive_in_cluster();  // No CTA writes to one that has yet to start.
  await_weights(params.overlap);
  release_successor(params.overlap);
  const int length = problem.lengths(0, sequence);
  const bool has_room = problem.has_room(length);
  CacheTiles<T, kWidth> tiles(problem, sequence, head, has_room ? length : 0,
                              (warp * splits + rank) * kTileTokens,
                              kAttentionWarps * splits * kTileTokens);

  const Token token(problem, sequence, query_head, head);
  Token::store(memory.queries[warp], token.query);
  publish(memory.of_new_token[warp], Token::dot(token.query, token.key) * scale, has_room ? 1 : NAN,
          token.value);
  if (has_room && rank == 0 && first_member == 0 && warp == 0) {
    Token::store(problem.keys.row(sequence, head, length), token.key);
    Token::store(problem.values.row(sequence, head, length), token.value);
  }
  __syncthreads();

  tiles.attend(memory.queries[0], memory.kQueryStride, scale);
  tiles.save(memory.of_warps[warp], heads);
  __syncthreads();

  const int owner = warp & (splits - 1);
  Result* const inbox = memory.of_ctas + warp - owner;
  await_cluster();
  if (warp < heads) {
    const auto own = merged<kWidth, kAttentionWarps>(
        kAttentionWarps, [&](int index) -> const Result& { return memory.of_warps[index][warp]; });
    publish(*in_cta(inbox + rank, owner), own.base, own.sum, own.totals);
  }
  sync_cluster();

  if (warp >= heads || rank != owner) return;
  auto whole = merged<kWidth, kMaxClusterSize + 1>(splits + 1, [&](int index) -> const Result& {
    return index == 0 ? memory.of_new_token[warp] : inbox[index - 1];
  });
  const float reciprocal = approximate_reciprocal(whole.sum);
  for (float& total : whole.totals) total *= reciprocal;
  Token::store(problem.result(sequence, query_head), whole.totals);
}

}  // namespace quantern
