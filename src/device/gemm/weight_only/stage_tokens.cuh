#pragma once

#include "device/gemm/mma.cuh"
#include "device/gemm/ring.cuh"

namespace quantern {

/// A warp's view of tokens whose stages lie right behind those of their weights.
class StageTokens {
 public:
  /// The warp's first row lies `offset` bytes into a stage, and each part has `part_rows`.
  __device__ StageTokens(int offset, int part_rows)
      : parts_{SharedOperand::swizzled(offset),
               SharedOperand::swizzled(offset + part_rows * kBlock)} {}

  __device__ static void acquire(const Ring& stage, int part) {
    if (part == 0) stage.wait_full(kStageBarrierBytes);
  }

  __device__ SharedOperand rows(const Ring& stage, int part) const {
    return parts_[part].advanced(stage.codes());
  }

  __device__ void leave(const Ring& stage, int part) {
    if (part == 1) previous_ = stage.empty_address();
  }

  __device__ void release_before(int part) const {
    if (part == 0 && previous_ != 0)
      LocalRelease{}(shared_at<uint64_t>(previous_ + kStageBarrierBytes));
  }

 private:
  SharedOperand parts_[2];  ///< For a stage at address 0.
  SharedAddress previous_ = 0;
};

}  // namespace quantern
