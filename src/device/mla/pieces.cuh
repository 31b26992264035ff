// Finds a CTA's pieces. Each warp that needs them does so for itself, which takes no barrier.
#pragma once

#include "device/thread.cuh"
#include "mla/schedule.h"
#include "ptx/instructions.cuh"

namespace quantern {

/// The rows of a CTA's piece, and where their results go.
struct alignas(16) PieceRows {
  int count;
  int first;   ///< In the sequence.
  int target;  ///< Of the output, or of the partial results.
  int is_partial;

  /// The count is not positive if none is left.
  __device__ PieceRows after(int skipped) const {
    return {count - skipped, first + skipped, target + skipped, is_partial};
  }
};

template <MlaTile kTile>
class Pieces {
 public:
  /// Reads the lengths.
  __device__ explicit Pieces(const MlaCall& call) : call_(call) {
    const int cta = blockIdx.y * gridDim.x + blockIdx.x;
    const int worker = call.plan.by_groups.divide(cta);
    first_row_ = (cta - worker * call.plan.groups) * kTile.rows;
    if (call.plan.dealt_workers == 0 || !deal(worker)) find_stretch(worker);
  }

  __device__ bool next() {
    return std::exchange(is_dealt_, false) ||
           stretch_.next(call_.problem, call_.plan, kTile, piece_);
  }

  __device__ const Piece& piece() const { return piece_; }
  __device__ int first_token() const { return piece_.first_tile * kTile.tokens; }
  __device__ int end_token() const { return piece_.end_tile * kTile.tokens; }

  /// The CTA's first row of a sequence's queries or outputs, or of a slot.
  __device__ int row_in(int sequence_or_slot) const {
    return sequence_or_slot * call_.problem.rows + first_row_;
  }

  __device__ PieceRows rows() const {
    const bool is_partial = piece_.count > 1;
    return {min(call_.problem.rows - first_row_, kTile.rows), first_row_,
            row_in(is_partial ? piece_.first_slot + piece_.index : piece_.sequence), is_partial};
  }

 private:
  __device__ static int sum_up_to_lane(int value, int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= lanes) break;
      const int earlier = __shfl_up_sync(~0U, value, distance);
      value += lane_index() >= distance ? earlier : 0;
    }
    return value;
  }

  /// Gives each of a few sequences workers of its own, in proportion, if there are enough. No
  /// worker then has two pieces. Floats divide sooner than integers, and every warp rounds them
  /// alike.
  __device__ bool deal(int worker) {
    const int sequences = call_.problem.sequences;
    const bool exists = lane_index() < sequences;
    const SequenceLength length = call_.problem.length(exists ? lane_index() : 0);
    const int tiles = exists ? kTile.count(length.tokens) : 0;
    const float due =
        tiles * call_.plan.dealt_workers * approximate_reciprocal(__reduce_add_sync(~0U, tiles));
    const int count = min(max(__float2int_ru(due - 0.001F), 1), tiles);
    const int end = sum_up_to_lane(count, sequences);
    if (__any_sync(~0U, end > call_.plan.workers)) return false;

    const int index = worker - (end - count);
    const float size = tiles * approximate_reciprocal(count);
    const uint32_t owner = __ballot_sync(~0U, unsigned(index) < count);
    const auto own = [&](int value) { return __shfl_sync(~0U, value, log2_of(owner)); };
    piece_ = {log2_of(owner),
              {own(length.tokens), bool(own(length.valid))},
              own(__float2int_rn(index * size)),
              own(index + 1 == count ? tiles : __float2int_rn((index + 1) * size)),
              own(index),
              own(count),
              worker - own(index)};
    is_dealt_ = owner != 0;
    return true;
  }

  __device__ int cost_of(int sequence) const {
    if (sequence >= call_.problem.sequences) return 0;
    return call_.plan.fixed_cost + kTile.count(call_.problem.length(sequence).tokens);
  }

  __device__ void find_stretch(int worker) {
    constexpr int kAtOnce = 4;
    const int sequences = call_.problem.sequences;
    int total = 0;
    int highest = 0;
#pragma unroll 1
    for (int first = 0; first < sequences; first += kAtOnce * kWarpSize) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int cost = cost_of(first + i * kWarpSize + lane_index());
        total += cost;
        highest = max(highest, cost);
      }
    }
    total = __reduce_add_sync(~0U, total);
    const bool is_even = __reduce_max_sync(~0U, highest) * sequences == total;
    stretch_ =
        Stretch(call_.plan, total, is_even ? call_.plan.even_workers : call_.plan.workers, worker);
#pragma unroll 1
    for (int skipped = kWarpSize; skipped == kWarpSize && stretch_.sequence() < sequences;) {
      const int cost = sum_up_to_lane(cost_of(stretch_.sequence() + lane_index()), kWarpSize);
      const bool is_before = cost <= stretch_.skippable_cost(call_.plan);
      skipped = __popc(__ballot_sync(~0U, is_before));
      stretch_.skip(skipped, __reduce_max_sync(~0U, is_before ? cost : 0));
    }
  }

  const MlaCall& call_;
  Stretch stretch_;
  Piece piece_;
  int first_row_;
  bool is_dealt_ = false;
};

}  // namespace quantern
