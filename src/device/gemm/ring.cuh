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
  __device__ uint64_t* full_barrier() const { return shared_at<uint64_t>(control_); }
  __device__ uint64_t* empty_barrier() const { return shared_at<uint64_t>(control_ + 8); }

  /// Announces that TMA will fill `bytes` of the stage.
  __device__ void expect(int bytes) const { Barrier::arrive_and_expect_tx(full_barrier(), bytes); }
  __device__ void wait_full() const { Barrier::wait(full_barrier(), phase_); }
  /// Passes at once on the first lap.
  __device__ void wait_empty() const { Barrier::wait(empty_barrier(), phase_ ^ 1); }

  __device__ void advance() {
    const bool wraps = --stages_left_ == 0;
    const int step = wraps ? 1 - stages_ : 1;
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
