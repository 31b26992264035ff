// The warpgroup that scores each tile against the queries, and runs the online softmax. The queries
// that it holds in registers make room for a third stage.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "device/gemm/mma.cuh"
#include "device/mla/wide/queries.cuh"
#include "device/warp_mma.cuh"

namespace quantern {

template <class T, class Loader>
class ScoreWarp {
 public:
  __device__ ScoreWarp(const MlaCall& call, int warp) : call_(call), warp_(warp) {}

  __device__ void run() {
#pragma unroll 1
    for (ring_.wait_full(); ring_.control().rows.count > 0; ring_.wait_full()) {
      take_queries();
      attend();
    }
    arrive_as_warp(&ring_.control().scored);
  }

 private:
  using Value = typename Loader::Value;
  using Scores = Fragment<kWideTile.tokens>;
  using Softmax = RunningSoftmax<Value, 1, 4>;
  static constexpr int kRegisterParts = Loader::Stages::kRegisterParts;

  __device__ bool leads() const { return threadIdx.x % kWarpgroupSize == 0; }

  /// The row whose address the lane gives to ldmatrix and stmatrix.
  __device__ int matrix_row() const { return warp_ * kWarpRows + lane_index() % kWarpRows; }

  __device__ void take_queries() {
    const QueryLoader<T, Loader> loader(ring_, warp_);
    loader.load(call_.problem);
    value_scale_ = cache_scale(call_.problem);
    cute::cp_async_wait<0>();
#pragma unroll
    for (int half = 0; half < 2; ++half)
      scales_[half] = score_scale(call_.problem) * value_scale_ * loader.convert(half);
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::NamedBarrier::sync(kWarpgroupSize, 0);
    const SharedAddress source =
        ring_.query_part(0) +
        swizzled(matrix_row() * kBlock + lane_index() / kWarpRows * kChunk, kBlock);
#pragma unroll
    for (int step = 0; step < kRegisterParts * kMmaSteps; ++step) {
      load_matrices(queries_.steps[step],
                    (source ^ step % kMmaSteps * 2 * kChunk) + step / kMmaSteps * kQueryPartBytes);
    }
    arrive_as_warp(&ring_.control().scored);
    arrive_if(leads(), ring_.granted_address());
    ring_.advance();
  }

  /// While tiles are waiting, the value warps get the tensor cores only as the next one's products
  /// end. They then keep those busy during its softmax, instead of delaying it.
  __device__ void attend() {
    Softmax softmax[2];
    SharedAddress withheld = 0;
    ring_.wait_full();
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      StageControl& control = ring_.control();
      Scores scores;
      start_products(scores, withheld);
      const bool is_last = control.is_last;
      const int tokens_left = control.tokens_left;
      finish_block(scores);

      scores.scale_rows({scales_[0], scales_[1]});
      if (tokens_left - call_.problem.hidden < kWideTile.tokens)
        hide_unseen(scores, call_.problem, control.rows.first + fragment_row(0), tokens_left);
      if (is_first || !weigh_as_before(scores, softmax)) weigh(scores, softmax);
      if (is_last) {
        const RowEnd ends[] = {softmax[0].finish(value_scale_), softmax[1].finish(value_scale_)};
        for (int half = 0; half < 2 && lane_index() % 4 == 0; ++half)
          control.ends[fragment_row(half)] = ends[half];
      }
      withheld = ring_.granted_address();
      ring_.advance();
      const bool is_waiting = !is_last && ring_.is_full();
      cutlass::arch::fence_view_async_shared();
      arrive_as_warp(&control.scored);
      if (!is_waiting) {
        arrive_if(leads(), std::exchange(withheld, 0));
        if (is_last) break;
        ring_.wait_full();
      }
    }
  }

  /// The parts in registers come last. Those issue only as they run, which times the grant.
  __device__ void start_products(Scores& scores, SharedAddress withheld) {
    const auto keys = SharedOperand::swizzled(ring_.codes(), kWideOctetBytes);
    const auto queries = SharedOperand::swizzled(ring_.query_part(kRegisterParts));

    cute::warpgroup_arrive();
#pragma unroll
    for (int part = kRopePart; part >= 0; --part) {
      const SharedOperand columns = keys.advanced(part * WideOctet::kPartBytes);
#pragma unroll
      for (int step = 0; step < kMmaSteps; ++step) {
        if (part < kRegisterParts) {
          issue_mma<Value>(scores, queries_.steps[part * kMmaSteps + step],
                           columns.descriptor(step), false);
        } else {
          issue_mma<MmaValue<Value>>(
              scores, {queries.advanced((part - kRegisterParts) * kQueryPartBytes), columns}, step,
              part == kRopePart && step == 0);
        }
      }
    }
    cute::warpgroup_commit_batch();
    arrive_if(withheld != 0 && leads(), withheld);
  }

  /// Leaves the tile's weights and factors in the stage.
  __device__ void weigh(Scores& scores, Softmax (&softmax)[2]) const {
    const auto absorb = [&](int half) {
      return softmax[half].absorb<2 * kWideOctets>(
          [&](int i) -> float& { return scores.at(i / 2, half, i % 2); });
    };
    share_factors({absorb(0), absorb(1)});
    share_weights([&](int i) { return scores.values[i]; });
  }

  /// Likewise, under the bases that the rows have, which spares the value warps their rescaling
  /// too. Returns false if those are too low.
  __device__ bool weigh_as_before(const Scores& scores, Softmax (&softmax)[2]) const {
    float sums[2] = {};
    share_factors({1, 1});
    share_weights([&](int i) {
      const float weight = softmax[i / 2 % 2].weight_of(scores.values[i]);
      sums[i / 2 % 2] += weight;
      return weight;
    });
    if (__any_sync(~0U, Softmax::is_excessive(fmaxf(sums[0], sums[1])))) return false;
    for (int half = 0; half < 2; ++half) softmax[half].add(sums[half]);
    return true;
  }

  __device__ void share_factors(const float (&factors)[2]) const {
    for (int half = 0; half < 2 && lane_index() % 4 == 0; ++half)
      ring_.control().factors[fragment_row(half)] = factors[half];
  }

  /// Calls `weight(i)` once for each of the thread's scores.
  template <class Weight>
  __device__ void share_weights(Weight weight) const {
    const SharedAddress target =
        ring_.part(lane_index() / kWarpRows, kWeightsPart) + matrix_row() * kChunk;
#pragma unroll
    for (int octet = 0; octet < kWideOctets; octet += 2) {
      const auto pairs = make_vector<Value>([&](int i) { return weight(4 * octet + i); });
      cute::SM90_U32x4_STSM_N::copy(pairs.words[0], pairs.words[1], pairs.words[2], pairs.words[3],
                                    *shared_at<cute::uint128_t>(target + octet * kWideOctetBytes));
    }
  }

  const MlaCall& call_;
  int warp_;
  typename Loader::Stages ring_;
  RegisterOperand<kRegisterParts * kMmaSteps> queries_;
  float scales_[2];
  float value_scale_;
};

}  // namespace quantern
