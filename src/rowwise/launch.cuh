// The row kernels of one input dtype. Each dtype has a file of its own, to compile in parallel.
#pragma once

#include "device/rowwise/kernel.cuh"
#include "rowwise/backends.h"
#include "runtime/launch.cuh"

namespace quantern {

template <DType kInput, PrologueForm kForm, size_t kIndex = 0>
Status launch_row_variant(const RowParams& params, const LaunchShape& shape, Device device,
                          cudaStream_t stream) {
  if constexpr (kIndex == kRowVariants.size()) {
    return failure(StatusCode::kUnsupported, "no row kernel was compiled for this plan");
  } else {
    if constexpr (is_compiled(kRowVariants[kIndex], kInput, kForm)) {
      if (params.plan.variant == kRowVariants[kIndex]) {
        return launch_kernel<row_op<Element<kInput>, kIndex, kForm>>(params, shape, device, stream);
      }
    }
    return launch_row_variant<kInput, kForm, kIndex + 1>(params, shape, device, stream);
  }
}

template <DType kInput>
Status launch_row_kernel(const RowProblem& problem, const RowPlan& plan, Device device,
                         const Launch& launch) {
  constexpr auto kLaunchers = []<int... kForms>(std::integer_sequence<int, kForms...>) {
    return std::array{launch_row_variant<kInput, PrologueForm{kForms}>...};
  }(std::make_integer_sequence<int, kPrologueForms>{});
  return kLaunchers[int(plan.prologue)](
      {launch.overlap, Divisor(plan.column_ctas), Divisor(plan.run_rows), plan, problem},
      {.grid = unsigned(plan.row_ctas) * plan.column_ctas,
       .threads = dim3(plan.team, plan.teams),
       .shared_bytes = plan.teams * plan.team_shared_bytes,
       .shares_sm = !plan.streams},
      device, launch.stream);
}

}  // namespace quantern
