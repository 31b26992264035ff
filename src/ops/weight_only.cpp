#include "quantern/weight_only.h"

#include <array>

#include "ops/dense_plan.h"
#include "ops/gemm_call.h"
#include "ops/packed_weight.h"
#include "ops/token_copy.h"

namespace quantern {
namespace {

/// A call whose arguments have passed every check. Its workspace holds the plan's, the weight, if
/// the call must pack that first, and then the tokens, if it must gather those.
struct Job {
  WeightOnlyProblem problem;
  Device device;
  std::array<Argument, 5> inputs;
  DensePlan plan;
  std::optional<AwqWeight> awq;
  std::optional<PackWord> packing;
  bool gathers = false;

  [[nodiscard]] int64_t weight_bytes() const { return packing ? problem.weight.layout.bytes() : 0; }
  [[nodiscard]] int64_t workspace_bytes() const {
    return plan.workspace_bytes + weight_bytes() +
           (gathers ? TokenCopy(problem.tokens, device).bytes() : 0);
  }
};

/// The checks that follow those of the weight.
template <class Call>
Status check_activations(const Call& call, Job& job) {
  const Argument x{"x", &call.x};
  const Argument out{"out", &call.out};
  const PackedLayout& layout = job.problem.weight.layout;
  QUANTERN_TRY(x.check({DType::kBFloat16, DType::kFloat16}));
  QUANTERN_TRY(out.check({call.x.dtype}));
  QUANTERN_TRY(
      check_product(x, layout.channels, layout.width, call.bias, call.out, job.problem.out));
  job.problem.tokens = rows_of(call.x);
  job.device = call.x.device;
  job.inputs[0] = x;
  job.inputs[1] = optional_argument("bias", call.bias);
  return check_placement(job.inputs, {&out, 1});
}

void plan(const GemmOptions& options, Job& job) {
  if constexpr (kBuiltWithCuda) {
    if (job.problem.out.empty() || !job.device.is_cuda()) return;
    const auto& [tokens, weight, out] = job.problem;
    const GemmShape shape{
        .tokens = out.tokens,
        .channels = out.channels,
        .k_blocks = weight.layout.blocks(),
        .format = format_of(weight.layout, job.awq ? WeightKind::kAwq : WeightKind::kPacked),
        .straddles = 2 * tokens.width % kBlock != 0};
    job.plan = DensePlan::of(
        job.problem, {shape, options.batch_invariant, false, options.launch.overlap}, job.device);
    job.gathers = weight.order != nullptr || !tokens.evenly_spaced() || !tokens.vectorizable();
  }
}

Status prepare(const WeightOnlyLinear& call, Job& job) {
  QUANTERN_TRY(check_packed(call.weight, job.problem.weight));
  job.inputs[2] = {"packed", &call.weight.bytes};
  job.inputs[3] = optional_argument("order", call.weight.order);
  QUANTERN_TRY(check_activations(call, job));
  plan(call.options, job);
  return {};
}

bool has_awq_kernel([[maybe_unused]] Device device) {
  if constexpr (kBuiltForHopper) return device.is_cuda() && !device_facts(device).portable;
  return false;
}

Status prepare(const AwqLinear& call, Job& job) {
  job.inputs[2] = {"qweight", &call.qweight};
  job.inputs[3] = {"scales", &call.scales};
  job.inputs[4] = {"qzeros", &call.qzeros};
  QUANTERN_TRY(job.inputs[2].check({DType::kInt32}));
  QUANTERN_TRY(job.inputs[2].check_rank(2));
  QUANTERN_TRY(job.inputs[3].check({DType::kBFloat16, DType::kFloat16}));
  const WeightFormat format{.channels = 8 * call.qweight.shape[1],
                            .width = call.qweight.shape[0],
                            .group_size = call.group_size,
                            .scale_dtype = call.scales.dtype,
                            .has_zero_points = true};
  PackWord packing;
  QUANTERN_TRY(check_stored(
      {{call.qweight, Packing::kAwq}, call.scales, CodeMatrix{call.qzeros, Packing::kAwq}}, format,
      {"qweight", "scales", "qzeros"}, true, packing));
  job.problem.weight = packing.packed;
  QUANTERN_TRY(check_activations(call, job));
  if (job.problem.out.empty()) return {};

  const AwqWeight awq{packing.packed.layout, rows_of(call.qweight), rows_of(call.scales),
                      rows_of(call.qzeros), packing.group_size};
  if (has_awq_kernel(job.device) && awq.codes.vectorizable() && awq.scales.vectorizable() &&
      awq.zero_points.vectorizable()) {
    job.awq = awq;
  } else {
    job.packing = packing;
  }
  plan(call.options, job);
  return {};
}

Status launch_job(Job& job, uint8_t* workspace, Launch launch) {
  WeightOnlyProblem& problem = job.problem;
  if (job.gathers) {
    uint8_t* const gathered = workspace + job.plan.workspace_bytes + job.weight_bytes();
    const auto [first, second] = job.plan.overlap_with_preparation(launch.overlap);
    launch.overlap = second;
    QUANTERN_TRY(realign(problem.tokens, gathered, job.device, {launch.stream, first},
                         problem.weight.order));
  }
  return job.awq ? job.plan.launch(AwqProblem{problem.tokens, *job.awq, problem.out}, workspace,
                                   job.device, launch)
                 : job.plan.launch(problem, workspace, job.device, launch);
}

Status execute(Job& job, uint8_t* scratch, Launch launch) {
  if (job.packing) {
    job.packing->packed.bytes = job.problem.weight.bytes = scratch + job.plan.workspace_bytes;
    QUANTERN_TRY(dispatch(*job.packing, job.device, launch.stream));
    launch.overlap.early_weights = false;
  }
  if constexpr (kBuiltWithCuda) {
    if (job.device.is_cuda()) return launch_job(job, scratch, launch);
  }
  gemm_on_cpu(job.problem);
  return {};
}

}  // namespace

Status workspace_size(const WeightOnlyLinear& call, int64_t& bytes) {
  return size_workspace<Job>(call, bytes);
}
Status workspace_size(const AwqLinear& call, int64_t& bytes) {
  return size_workspace<Job>(call, bytes);
}

Status run(const WeightOnlyLinear& call, const WorkspaceAllocator& allocate) {
  return run_call<Job>(call, allocate);
}
Status run(const AwqLinear& call, const WorkspaceAllocator& allocate) {
  return run_call<Job>(call, allocate);
}

}  // namespace quantern
