#include "quantern/block_fp8.h"

#include "ops/direct_job.h"

namespace quantern {
namespace {

struct Job : DirectJob<BlockFp8Scales> {};

BlockScales scales_of(const Rows& rows) {
  return {rows.matrix<const float>(), rows.count, rows.width};
}

/// Checks the weight, and the shapes that it implies for the input, the output and the bias.
Status check_operands(const Argument& input, const BlockFp8Weight& weight, const TensorView& out,
                      Job& job) {
  BlockFp8Problem& problem = job.problem;
  const Argument scales{"weight_scale", &weight.scales};
  QUANTERN_TRY(check_offset("n_offset", weight.n_offset, 1, kBlock));
  QUANTERN_TRY(check_offset("k_offset", weight.k_offset, kChunk, kBlock));
  problem.n_offset = static_cast<int>(weight.n_offset);
  problem.k_offset = static_cast<int>(weight.k_offset);
  QUANTERN_TRY(job.check_weight(weight.codes, {DType::kFloat8E4M3}));
  QUANTERN_TRY(scales.check({DType::kFloat32}));
  QUANTERN_TRY(scales.check_shape(
      {ceil_div(problem.n_offset + problem.weights.count, kBlock), problem.blocks()}));
  problem.scales.weights = scales_of(rows_of(weight.scales));
  job.inputs = {{input,
                 {"a_scale"},
                 {"weight", &weight.codes},
                 scales,
                 optional_argument("bias", weight.bias)}};
  return job.check_activations(input, weight.bias, out);
}

Status prepare(const BlockFp8Gemm& call, Job& job) {
  const Argument a{"a", &call.a};
  const Argument scales{"a_scale", &call.a_scales};
  QUANTERN_TRY(a.check({DType::kFloat8E4M3}));
  QUANTERN_TRY(check_operands(a, call.weight, call.out, job));
  QUANTERN_TRY(scales.check({DType::kFloat32}));
  QUANTERN_TRY(scales.check_rows_like(call.a, job.problem.blocks()));
  const Rows scale_rows = rows_of(call.a_scales);
  QUANTERN_TRY(scales.check_layout(scale_rows.evenly_spaced(), "rows must be evenly spaced"));
  job.problem.scales.tokens = scales_of(scale_rows);
  job.inputs[1] = scales;
  return job.place_and_plan(call.out, call.options);
}

Status prepare(const BlockFp8Linear& call, Job& job) {
  const Argument x{"x", &call.x};
  QUANTERN_TRY(x.check({DType::kBFloat16, DType::kFloat16}));
  QUANTERN_TRY((Argument{"out", &call.out}.check({call.x.dtype})));
  QUANTERN_TRY(check_operands(x, call.weight, call.out, job));
  job.problem.scales.power_of_two = call.power_of_two_scales;
  job.scale_bytes = int64_t{4} * job.problem.tokens.count * job.problem.blocks();
  return job.place_and_plan(call.out, call.options);
}

Status execute(Job& job, uint8_t* workspace, const Launch& launch) {
  BlockFp8Problem& problem = job.problem;
  return job.run(workspace, launch, [&](RowProblem& quantizer, void* memory) {
    TensorView scales =
        contiguous_view(memory, DType::kFloat32, {quantizer.rows, problem.blocks()});
    scales.strides = {1, quantizer.rows};  // The GEMM loads one block of many tokens at a time.
    quantizer.power_of_two = problem.scales.power_of_two;
    quantizer.scaling = Scaling::kGroup;
    quantizer.grid = make_grid({1, kBlock}, problem.k_offset, quantizer.tensors.input);
    quantizer.grid.scales = rows_of(scales);
    problem.scales.tokens = scales_of(quantizer.grid.scales);
  });
}

}  // namespace

Status workspace_size(const BlockFp8Gemm& call, int64_t& bytes) {
  return size_workspace<Job>(call, bytes);
}
Status workspace_size(const BlockFp8Linear& call, int64_t& bytes) {
  return size_workspace<Job>(call, bytes);
}

Status run(const BlockFp8Gemm& call, const WorkspaceAllocator& allocate) {
  return run_call<Job>(call, allocate);
}
Status run(const BlockFp8Linear& call, const WorkspaceAllocator& allocate) {
  return run_call<Job>(call, allocate);
}

}  // namespace quantern
