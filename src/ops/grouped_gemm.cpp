#include "ops/expert_job.h"

namespace quantern {
namespace {

struct Job : ExpertJob {
  ExpertGemm gemm;
  int64_t realigned = Scratch::kAbsent;
};

Status check_groups(const GroupedGemm& call, Job& job) {
  const Argument& groups = job.inputs[4];
  const int experts = job.gemm.weights.experts;
  const bool masked = call.form == GroupedGemm::Form::kMasked;
  const int64_t rows = call.a.shape[masked ? 1 : 0];
  const int64_t width = job.gemm.weights.width;
  QUANTERN_TRY(masked ? job.inputs[0].check_shape({experts, rows, width})
                      : job.inputs[0].check_shape({rows, width}));
  QUANTERN_TRY(groups.check({DType::kInt32, DType::kInt64}));
  QUANTERN_TRY(groups.check_shape({masked ? experts : rows}));
  if (call.expected_rows < 0)
    return invalid_argument("expected_m is ", call.expected_rows, ", expected 0 or more");

  const int slots = masked ? std::max(static_cast<int>(rows), 1) : 1;
  IndexMatrix ids = rows_of(call.groups).indices();
  ids.words.row_stride = ids.words.column_stride;  // As a column.
  job.gemm.routing = {.pairs = job.gemm.tokens.count,
                      .top_k = 1,
                      .slots = slots,
                      .by_slots = Divisor(slots),
                      .experts = experts,
                      .routed_experts = experts,
                      .masked = masked,
                      .ids = ids};
  const double even_load = static_cast<double>(job.gemm.tokens.count) / experts;
  job.request.load = call.expected_rows > 0
                         ? std::min(static_cast<double>(call.expected_rows), even_load)
                         : even_load;
  return {};
}

Status prepare(const GroupedGemm& call, Job& job) {
  const bool masked = call.form == GroupedGemm::Form::kMasked;
  const Argument a{"a", &call.a};
  const Argument scales{"a_scale", &call.a_scales};
  job.inputs = {{a,
                 scales,
                 {"weight", &call.weight.codes},
                 {"weight_scale", &call.weight.scales},
                 {masked ? "masked_m" : "expert_ids", &call.groups}}};
  ExpertGemm& gemm = job.gemm;
  QUANTERN_TRY(a.check({DType::kFloat8E4M3}));
  QUANTERN_TRY(a.check_rank(masked ? 3 : 2));
  gemm.tokens = rows_of(call.a);
  QUANTERN_TRY(check_fp8_experts(job.inputs[2], job.inputs[3], 1, false, gemm.weights));
  QUANTERN_TRY(check_groups(call, job));
  QUANTERN_TRY(scales.check({DType::kFloat32}));
  QUANTERN_TRY(scales.check_rows_like(call.a, gemm.weights.blocks()));
  gemm.token_scales = rows_of(call.a_scales);
  Rows out;
  QUANTERN_TRY(check_vector_output(call.out, call.a, gemm.weights.channels,
                                   {DType::kBFloat16, DType::kFloat16}, out));
  gemm.dtype = out.dtype;
  gemm.out = as_bytes(out).matrix<uint8_t>();
  job.request.batch_invariant = call.options.batch_invariant;
  QUANTERN_TRY(job.place_and_plan(call.out, gemm.routing, out.width));
  if (!job.can_gather(gemm.tokens))
    job.realigned = job.scratch.take(TokenCopy(gemm.tokens, job.device).bytes());
  return {};
}

Status execute(Job& job, uint8_t* workspace, const Launch& launch) {
  const KernelRun kernels(launch);
  QUANTERN_TRY(job.sort(job.gemm, workspace, kernels));
  const bool realigns = job.realigned != Scratch::kAbsent;
  if (realigns)
    QUANTERN_TRY(
        realign(job.gemm.tokens, workspace + job.realigned, job.device, kernels.next(false)));
  return job.multiply(job.gemm, kernels.last(realigns));
}

}  // namespace

Status workspace_size(const GroupedGemm& call, int64_t& bytes) {
  return size_workspace<Job>(call, bytes);
}
Status run(const GroupedGemm& call, const WorkspaceAllocator& allocate) {
  return run_call<Job>(call, allocate);
}

}  // namespace quantern
