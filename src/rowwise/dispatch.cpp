#include "rowwise/dispatch.h"

#include "rowwise/backends.h"
#include "runtime/checks.h"

namespace quantern {
namespace {

Status run_rows(const RowProblem& problem, Device device, const Launch& launch) {
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) {
      const DType dtype = problem.tensors.input.dtype;
      const auto launcher = dtype == DType::kBFloat16  ? launch_row_kernel<DType::kBFloat16>
                            : dtype == DType::kFloat16 ? launch_row_kernel<DType::kFloat16>
                                                       : launch_row_kernel<DType::kFloat32>;
      const RowPlan plan = plan_rows(problem, device_facts(device));
      const int shared_bytes = device_facts(device).shared_bytes_per_cta;
      if (plan.teams * plan.team_shared_bytes > shared_bytes) {
        return failure(StatusCode::kUnsupported, "block_size is ", problem.hadamard.size.block(),
                       ", expected one whose FP32 values fit this GPU's ", shared_bytes,
                       " bytes of shared memory");
      }
      return launcher(problem, plan, device, launch);
    }
  }
  row_op_on_cpu(problem);
  return {};
}

Status find_scales(const RowProblem& problem, Device device, const Launch& launch) {
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) return launch_find_scales(problem, device, launch);
  }
  find_scales_on_cpu(problem);
  return {};
}

}  // namespace

Status dispatch(const RowProblem& problem, Device device, const Launch& launch) {
  const bool has_values = problem.rows > 0 && problem.width > 0;
  // A token or a tensor without values still has a scale.
  const bool has_scales = problem.scaling != Scaling::kStatic && !problem.grid.empty();
  if (!has_values && !has_scales) return {};
  if (problem.scaling != Scaling::kTensor && problem.scaling != Scaling::kBlock) {
    return run_rows(problem, device, launch);
  }
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda() && is_small_tensor(problem))
      return launch_small_tensor(problem, device, launch);
  }
  const int steps = has_values ? 2 : 1;
  QUANTERN_TRY(find_scales(problem, device, {launch.stream, launch.overlap.step(0, steps)}));
  if (!has_values) return {};
  RowProblem encoding = problem;
  encoding.scaling = Scaling::kStatic;
  return run_rows(encoding, device, {launch.stream, launch.overlap.step(1, steps)});
}

Status dispatch(const DequantizeProblem& problem, Device device, const Launch& launch) {
  if (problem.out.count == 0 || problem.out.width == 0) return {};
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) return launch_dequantize(problem, device, launch);
  }
  dequantize_on_cpu(problem);
  return {};
}

}  // namespace quantern
