// What the grouped GEMM and the expert layer share.
#pragma once

#include <array>

#include "moe/backends.h"
#include "ops/gemm_call.h"
#include "ops/token_copy.h"
#include "quantern/moe.h"

namespace quantern {

/// Checks the codes, and fills in all of `weights` but its offsets, which must be set.
Status check_fp8_experts(const Argument& codes, const Argument& scales, int parts,
                         bool may_be_per_channel, ExpertWeights& weights);

struct ExpertJob {
  Device device;
  std::array<Argument, 8> inputs;
  ExpertRequest request;
  ExpertPlan plan;
  Scratch scratch;

  [[nodiscard]] int64_t workspace_bytes() const { return scratch.bytes(); }

  /// The last checks, once each of the `inputs` has passed its own, and then the plan and its
  /// table.
  Status place_and_plan(const TensorView& out, const Routing& routing, int channels);

  /// Runs the kernel that sorts the pairs, if the plan has one.
  Status sort(ExpertGemm& gemm, uint8_t* workspace, const KernelRun& kernels) const;

  [[nodiscard]] bool can_gather(const Rows& rows) const {
    return !device.is_cuda() ||
           (rows.evenly_spaced() && rows.vectorizable() && rows.strides[0] < kMaxRows);
  }

  Status multiply(const ExpertGemm& gemm, const Launch& launch) const;

 private:
  int64_t table_ = Scratch::kAbsent;
};

}  // namespace quantern
