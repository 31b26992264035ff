// A warp routes a token. Its lanes hold experts in turn, through shared memory.
#include "device/overlap.cuh"
#include "device/vector.cuh"
#include "moe/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kWarps = 4;

struct TopKParams {
  Overlap overlap;
  Divisor by_group_size;
  TopKProblem problem;
};

/// The lowest index of the highest rank that any lane offers.
__device__ int best_of(uint32_t rank, int index) {
  return __reduce_min_sync(~0U, rank == __reduce_max_sync(~0U, rank) ? index : kMaxExperts);
}

/// A bit for each group that may be chosen from.
__device__ uint32_t open_groups(const TopKProblem& problem, const float* merits) {
  if (problem.top_groups == problem.groups) return ~0U;
  __syncwarp();
  uint32_t rank = lane_index() < problem.groups ? problem.group_rank(merits, lane_index()) : 0;
  uint32_t open = 0;
  for (int i = 0; i < problem.top_groups; ++i) {
    const int group = best_of(rank, lane_index());
    open |= 1U << group;
    if (group == lane_index()) rank = 0;
  }
  return open;
}

/// Each lane takes kEach experts.
template <int kEach>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    route(const __grid_constant__ TopKParams params) {
  __shared__ float all_merits[kWarps][kEach * kWarpSize];
  __shared__ float all_scores[kWarps][kEach * kWarpSize];
  const TopKProblem& problem = params.problem;
  const int experts = problem.logits.width;
  const int token = blockIdx.x * kWarps + warp_index();
  float* const merits = all_merits[warp_index()];
  float* const scores = all_scores[warp_index()];
  await_inputs();
  release_successor(params.overlap);
  if (token >= problem.logits.count) return;

  float logits[kEach];
  float biases[kEach] = {};
  load_strided_floats(logits, problem.logits, token, lane_index(), kWarpSize, -INFINITY);
  if (problem.bias.present())
    load_strided_floats(biases, problem.bias, 0, lane_index(), kWarpSize, 0);
  float peak = -INFINITY;
  float total = 0;
  if (problem.scoring == Scoring::kSoftmax) {
#pragma unroll
    for (const float logit : logits) peak = fmaxf(peak, logit);
    peak = over_lanes(peak, 1, kWarpSize, kLarger);
#pragma unroll
    for (const float logit : logits) total += expf(logit - peak);
    total = over_lanes(total, 1, kWarpSize, std::plus{});
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int expert = i * kWarpSize + lane_index();
    scores[expert] = problem.score(logits[i], peak, total);
    merits[expert] = problem.bias.present() ? scores[expert] + biases[i] : logits[i];
  }

  const uint32_t open = open_groups(problem, merits);
  uint32_t ranks[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int expert = i * kWarpSize + lane_index();
    const bool eligible =
        expert < experts && (open >> params.by_group_size.divide(expert) & 1) != 0;
    ranks[i] = eligible ? rank_of(merits[expert]) : 0;
  }
  int chosen = 0;  // For the slot that has the lane's number.
#pragma unroll 1
  for (int slot = 0; slot < problem.ids.width; ++slot) {
    uint32_t best = 0;
    int best_index = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (ranks[i] > best) best_index = i;
      best = max(best, ranks[i]);
    }
    const int expert = best_of(best, best_index * kWarpSize + lane_index());
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (expert == i * kWarpSize + lane_index()) ranks[i] = 0;
    }
    if (slot == lane_index()) chosen = expert;
  }

  __syncwarp();
  const bool has_slot = lane_index() < problem.ids.width;
  const float score = has_slot ? scores[chosen] : 0;
  const float sum = over_lanes(score, 1, kWarpSize, std::plus{});
  if (!has_slot) return;
  problem.ids.at<int32_t>(token, lane_index()) = chosen;
  problem.weights.at<float>(token, lane_index()) = problem.weight(score, sum);
}

template <int kEach>
Status launch_route(const TopKParams& params, Device device, CUstream_st* stream) {
  if constexpr (kEach * kWarpSize < kMaxExperts) {
    if (params.problem.logits.width > kEach * kWarpSize)
      return launch_route<2 * kEach>(params, device, stream);
  }
  const LaunchShape shape{ceil_div(params.problem.logits.count, kWarps), kWarps * kWarpSize};
  return launch_kernel<route<kEach>>(params, shape, device, stream);
}

}  // namespace

Status launch_top_k(const TopKProblem& problem, Device device, const Launch& launch) {
  return launch_route<4>({launch.overlap, Divisor(problem.group_size), problem}, device,
                         launch.stream);
}

}  // namespace quantern
