// A ring of shared-memory stages between loader warps and math warps.
//
// A stage's `full` barrier completes when its loaders have arrived and the bytes that they
// announced have landed. Its `empty` barrier completes when every math warp that reads those bytes,
// in any CTA, has released it.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cute/arch/cluster_sm90.hpp>

#include "device/thread.cuh"
#include "gemm/tiling.h"

namespace quantern {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

/// A warp's release of a stage that only its own CTA fills.
struct LocalRelease {
  __device__ void operator()(uint64_t* empty_barrier) const {
    if (lane_index() == 0) Barrier::arrive(empty_barrier);
  }
};

/// One thread's position in the ring.
class Ring {
 public:
  __device__ explicit Ring(const RingLayout& layout)
      : stages_(layout.stages),
        code_bytes_(layout.code_bytes),
        control_bytes_(layout.control_bytes),
        codes_(pinned(shared_address(layout.codes))),
        control_(pinned(shared_address(layout.controls))),
        stages_left_(layout.stages) {}

  /// All `warps` warps call this, and a barrier publishes the result. They share the work because
  /// the lanes of one warp would do it one after another, at about 100 cycles a stage.
  __device__ void initialize(int arrivals, int releases, int warp, int warps) const {
    if (!cute::elect_one_sync()) return;
#pragma unroll 1
    for (int stage = warp; stage < stages_; stage += warps) {
      auto* barriers = shared_at<uint64_t>(control_ + stage * control_bytes_);
      Barrier::init(barriers, arrivals);
      Barrier::init(barriers + 1, releases);
    }
    cutlass::arch::fence_barrier_init();
  }

  __device__ SharedAddress codes() const { return codes_; }
  __device__ SharedAddress scales() const { return control_ + kStageBarrierBytes; }
  __device__ SharedAddress full_address() const { return control_; }
  __device__ SharedAddress empty_address() const { return control_ + 8; }
  __device__ uint64_t* full_barrier() const { return shared_at<uint64_t>(full_address()); }
  __device__ uint64_t* empty_barrier() const { return shared_at<uint64_t>(empty_address()); }

  /// Announces that TMA will fill `bytes` of the stage.
  __device__ void expect(int bytes) const { Barrier::arrive_and_expect_tx(full_barrier(), bytes); }
  /// `offset` selects a ring whose barriers lie that far behind these.
  __device__ void wait_full(int offset = 0) const {
    Barrier::wait(shared_at<uint64_t>(control_ + offset), phase_);
  }
  __device__ bool is_full() const { return Barrier::test_wait(full_barrier(), phase_, true); }
  /// Passes at once on the first lap.
  __device__ void wait_empty() const { Barrier::wait(empty_barrier(), phase_ ^ 1); }

  /// A loader whose stages another CTA releases stays until the last of those has arrived.
  __device__ void wait_all_empty() {
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage, advance()) wait_empty();
  }

  __device__ void advance(bool moves = true) {
    stages_left_ -= moves;
    const bool wraps = stages_left_ == 0;
    const int step = wraps ? 1 - stages_ : moves;
    codes_ += step * code_bytes_;
    control_ += step * control_bytes_;
    phase_ ^= wraps;
    if (wraps) stages_left_ = stages_;
  }

 private:
  int stages_;
  int code_bytes_;
  int control_bytes_;
  SharedAddress codes_;
  SharedAddress control_;
  int stages_left_;
  uint32_t phase_ = 0;
};

}  // namespace quantern
