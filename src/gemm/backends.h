// What the checked GEMM calls hand to a backend. No problem is empty.
#pragma once

#include "gemm/plan.h"
#include "gemm/problem.h"
#include "quantern/launch.h"
#include "quantern/status.h"

namespace quantern {

void gemm_on_cpu(const BlockFp8Problem& problem);
void gemm_on_cpu(const ScaledProblem& problem);
void gemm_on_cpu(const WeightOnlyProblem& problem);
void word_task_on_cpu(const WordTask& any_task);

Status launch_gemm(const BlockFp8Problem& problem, const DecodeTiling& tiling, Device device,
                   const Launch& launch);
Status launch_gemm(const BlockFp8Problem& problem, const PrefillTiling& tiling, Device device,
                   const Launch& launch);
Status launch_gemm(const ScaledProblem& problem, const DecodeTiling& tiling, Device device,
                   const Launch& launch);
Status launch_gemm(const ScaledProblem& problem, const PrefillTiling& tiling, Device device,
                   const Launch& launch);
Status launch_gemm(const WeightOnlyProblem& problem, const DecodeTiling& tiling, Device device,
                   const Launch& launch);
Status launch_gemm(const WeightOnlyProblem& problem, const PackedPrefillTiling& tiling,
                   Device device, const Launch& launch);
Status launch_gemm(const AwqProblem& problem, const DecodeTiling& tiling, Device device,
                   const Launch& launch);
Status launch_gemm(const AwqProblem& problem, const PackedPrefillTiling& tiling, Device device,
                   const Launch& launch);

/// The planner gives a problem only tilings that it has a kernel for.
template <class Problem>
Status launch_plan(const Problem& problem, const GemmPlan& plan, Device device,
                   const Launch& launch) {
  return std::visit(
      [&](const auto& tiling) -> Status {
        if constexpr (requires { launch_gemm(problem, tiling, device, launch); }) {
          return launch_gemm(problem, tiling, device, launch);
        }
        return {StatusCode::kUnsupported, "no kernel has this plan"};
      },
      plan);
}

/// Copies rows to dense ones of `row_bytes`, a multiple of 16, taking their columns in `order`
/// unless that is null.
Status launch_gather_rows(const Rows& rows, const int32_t* order, void* dense, int row_bytes,
                          Device device, const Launch& launch);

Status launch_word_task(const WordTask& any_task, Device device, CUstream_st* stream);

}  // namespace quantern
