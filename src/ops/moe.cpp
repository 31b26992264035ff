// The expert layer: [sort] [prepare x] gate and up [quantize] down, combine. The plan says which
// of the steps in brackets the two GEMMs do themselves.
#include <utility>

#include "ops/expert_job.h"
#include "ops/packed_weight.h"
#include "rowwise/dispatch.h"

namespace quantern {
namespace {

/// Where the FP8 codes of some rows lie in the workspace, and their scales.
struct QuantizedRows {
  int64_t codes = Scratch::kAbsent;
  int64_t scales = Scratch::kAbsent;

  [[nodiscard]] bool present() const { return codes != Scratch::kAbsent; }
};

struct Job : ExpertJob {
  ExpertGemm gate_up;
  ExpertWeights down;
  int64_t realigned = Scratch::kAbsent;
  QuantizedRows quantized_x;
  int64_t hidden = Scratch::kAbsent;  ///< Absent where the gated GEMM writes codes.
  QuantizedRows quantized_hidden;
  int64_t pair_values = 0;
  Combination combination;

  [[nodiscard]] int groups(int width) const {
    return down.per_channel() ? 1 : ceil_div(width, kBlock);
  }

  [[nodiscard]] TokenCopy codes_of(const Rows& values) const {
    return {values, DType::kFloat8E4M3, device};
  }

  /// Those between the two GEMMs.
  [[nodiscard]] TokenCopy hidden_values() const {
    return {rows_of(contiguous_view(nullptr, gate_up.dtype,
                                    {gate_up.routing.pairs, gate_up.weights.outputs()})),
            device};
  }

  QuantizedRows take_quantized(const Rows& values) {
    return {scratch.take(codes_of(values).bytes()),
            scratch.take(int64_t{4} * values.count * groups(values.width))};
  }
};

Status check_packed_experts(const Argument& bytes, const WeightFormat& format, int parts,
                            ExpertWeights& weights) {
  QUANTERN_TRY(check_format(format));
  if (format.code != WeightCode::kInt4)
    return invalid_argument(bytes.name, " has 8-bit codes, expected 4-bit ones");
  if (format.channels == 0 || format.channels % kChunk != 0 || format.width % kChunk != 0) {
    return invalid_argument(bytes.name, " is of weights [", format.channels, ", ", format.width,
                            "], expected positive multiples of ", kChunk);
  }
  const PackedLayout layout(format);
  const TensorView& tensor = *bytes.tensor;
  QUANTERN_TRY(bytes.check({DType::kUInt8}));
  QUANTERN_TRY(bytes.check_shape({std::clamp<int64_t>(tensor.shape[0], 1, kMaxExperts), parts,
                                  layout.shape()[0], layout.shape()[1]}));
  const Rows rows = rows_of(tensor);
  QUANTERN_TRY(bytes.check_layout(
      rows.vectorizable() && rows.evenly_spaced() && rows.strides[0] == rows.width,
      "it must be dense and 16-byte aligned"));
  weights = {.format = ExpertWeights::Format::kPacked,
             .experts = static_cast<int>(tensor.shape[0]),
             .parts = parts,
             .channels = layout.channels,
             .width = layout.width,
             .codes = static_cast<uint8_t*>(tensor.data),
             .expert_stride = parts * layout.bytes(),
             .part_stride = layout.bytes(),
             .layout = layout};
  return {};
}

/// `arguments` have their names, and get their tensors.
Status check_experts(const Experts& experts, int parts, std::span<Argument, 2> arguments,
                     ExpertWeights& weights) {
  if (const auto* packed = std::get_if<PackedExperts>(&experts)) {
    arguments[0].tensor = &packed->bytes;
    return check_packed_experts(arguments[0], packed->format, parts, weights);
  }
  const auto& fp8 = std::get<Fp8Experts>(experts);
  arguments[0].tensor = &fp8.codes;
  arguments[1].tensor = &fp8.scales;
  return check_fp8_experts(arguments[0], arguments[1], parts, true, weights);
}

Status check_weights(const Moe& call, Job& job) {
  ExpertWeights& gate_up = job.gate_up.weights;
  ExpertWeights& down = job.down;
  QUANTERN_TRY(check_offset("intermediate_offset", call.intermediate_offset, kChunk, kBlock));
  gate_up.n_offset = down.k_offset = static_cast<int>(call.intermediate_offset);
  QUANTERN_TRY(check_experts(call.gate_up, 2, std::span(job.inputs).subspan<4, 2>(), gate_up));
  QUANTERN_TRY(check_experts(call.down, 1, std::span(job.inputs).subspan<6, 2>(), down));
  if (down.experts != gate_up.experts || down.channels != gate_up.width ||
      down.width != gate_up.channels) {
    return invalid_argument("down is of weights [", down.experts, ", ", down.channels, ", ",
                            down.width, "], expected [", gate_up.experts, ", ", gate_up.width, ", ",
                            gate_up.channels, "] to go with gate_up");
  }
  constexpr std::array kFormats{"block scales", "channel scales", "packed weights"};
  const auto format_name = [&](const ExpertWeights& weights) {
    return kFormats[std::to_underlying(weights.format)];
  };
  if (down.format != gate_up.format) {
    return invalid_argument("down has ", format_name(down), ", expected ", format_name(gate_up),
                            " like gate_up");
  }
  if (call.intermediate_offset != 0 && down.format != ExpertWeights::Format::kBlockFp8) {
    return invalid_argument("intermediate_offset is ", call.intermediate_offset,
                            ", expected 0 with ", format_name(down));
  }
  return {};
}

Status check_routing(const Moe& call, Job& job) {
  const Argument& ids = job.inputs[1];
  const Argument& weights = job.inputs[2];
  const int experts = job.down.experts;
  QUANTERN_TRY(ids.check({DType::kInt32, DType::kInt64}));
  const int64_t top_k = call.ids.shape[call.ids.rank - 1];
  QUANTERN_TRY(ids.check_rows_like(call.x, std::clamp<int64_t>(top_k, 1, kMaxChoices)));
  const Rows id_rows = rows_of(call.ids);
  QUANTERN_TRY(ids.check_layout(id_rows.evenly_spaced(), "rows must be evenly spaced"));
  QUANTERN_TRY(weights.check(kFloats));
  QUANTERN_TRY(weights.check_rows_like(call.x, top_k));
  QUANTERN_TRY(
      check_offset("shared_experts", call.shared_experts, 1, std::min(experts, kMaxChoices + 1)));
  const auto slots = static_cast<int>(top_k + call.shared_experts);
  if (int64_t{id_rows.count} * slots > kMaxRows) {
    return invalid_argument("x has ", id_rows.count, " tokens for ", slots,
                            " experts each, expected at most 2^30 in all");
  }
  Routing& routing =
      job.gate_up.routing = {.pairs = id_rows.count * slots,
                             .top_k = id_rows.width,
                             .slots = slots,
                             .by_slots = Divisor(slots),
                             .experts = experts,
                             .routed_experts = experts - static_cast<int>(call.shared_experts),
                             .ids = id_rows.indices()};
  if (call.expert_map) {
    const Argument& map = job.inputs[3];
    QUANTERN_TRY(map.check({DType::kInt32}));
    QUANTERN_TRY(map.check_shape({std::max<int64_t>(call.expert_map->shape[0], 1)}));
    QUANTERN_TRY(
        map.check_layout(rows_of(*call.expert_map).column_stride == 1, "it must be dense"));
    routing.map = static_cast<const int32_t*>(call.expert_map->data);
    routing.map_size = static_cast<int>(call.expert_map->shape[0]);
  }
  job.request.tokens = id_rows.count;
  job.request.load = static_cast<double>(id_rows.count) * routing.top_k /
                     (call.expert_map ? routing.map_size : routing.routed_experts);
  return {};
}

void lay_out_workspace(Job& job) {
  const Rows& x = job.gate_up.tokens;
  const int64_t pairs = job.gate_up.routing.pairs;
  const TokenCopy hidden = job.hidden_values();
  if (!job.down.packed() && !job.plan.quantizes) {
    job.quantized_x = job.take_quantized(x);
    job.quantized_hidden = job.take_quantized(hidden.rows_at(nullptr));
  } else if (!job.can_gather(x)) {
    job.realigned = job.scratch.take(TokenCopy(x, job.device).bytes());
  }
  if (job.plan.swapped || job.down.per_channel()) job.hidden = job.scratch.take(hidden.bytes());
  job.pair_values = job.scratch.take(2 * pairs * x.width);
}

Status prepare(const Moe& call, Job& job) {
  const Argument x{"x", &call.x};
  job.inputs = {{x,
                 {"topk_ids", &call.ids},
                 {"topk_weights", &call.weights},
                 optional_argument("expert_map", call.expert_map),
                 {"gate_up"},
                 {"gate_up_scale"},
                 {"down"},
                 {"down_scale"}}};
  QUANTERN_TRY(x.check({DType::kBFloat16, DType::kFloat16}));
  QUANTERN_TRY(check_weights(call, job));
  const int width = job.down.channels;
  QUANTERN_TRY(x.check_rows_like(call.x, width));
  QUANTERN_TRY(check_routing(call, job));
  Rows out;
  QUANTERN_TRY(check_vector_output(call.out, call.x, width, {call.x.dtype}, out));

  ExpertGemm& gemm = job.gate_up;
  gemm.tokens = rows_of(call.x);
  gemm.by_pairs_per_row = gemm.routing.by_slots;
  gemm.power_of_two = call.power_of_two_scales;
  gemm.dtype = call.x.dtype;
  job.combination = {.tokens = out.count,
                     .channels = width,
                     .dtype = out.dtype,
                     .out = out.matrix<uint16_t>(),
                     .weights = rows_of(call.weights)};
  job.request.packed = job.down.packed();
  job.request.may_quantize = true;
  job.request.per_channel = job.down.per_channel();
  job.request.batch_invariant = call.options.batch_invariant;
  QUANTERN_TRY(job.place_and_plan(call.out, gemm.routing, std::max(width, gemm.weights.outputs())));
  lay_out_workspace(job);
  return {};
}

/// Makes the codes at `place` the tokens of `gemm`.
void point_at_codes(const Job& job, uint8_t* workspace, QuantizedRows place, ExpertGemm& gemm) {
  const int64_t rows = gemm.tokens.count;
  const int width = gemm.tokens.width;
  gemm.tokens = job.codes_of(gemm.tokens).rows_at(workspace + place.codes);
  gemm.token_scales = rows_of(
      contiguous_view(workspace + place.scales, DType::kFloat32, {rows, job.groups(width)}));
  if (job.down.per_channel()) gemm.token_scales.column_stride = 0;
}

Status quantize_tokens(const Job& job, uint8_t* workspace, QuantizedRows place, ExpertGemm& gemm,
                       const Launch& launch) {
  const Rows values = gemm.tokens;
  point_at_codes(job, workspace, place, gemm);
  const bool whole = job.down.per_channel();
  RowProblem quantizer{.rows = values.count,
                       .width = values.width,
                       .power_of_two = gemm.power_of_two,
                       .scaling = whole ? Scaling::kToken : Scaling::kGroup,
                       .tensors = {.input = values, .codes = gemm.tokens},
                       .grid = make_grid(whole ? kPerToken : GroupShape{1, kBlock}, 0, values)};
  quantizer.grid.scales = gemm.token_scales;
  return dispatch(quantizer, job.device, launch);
}

/// Gives the down GEMM, and points the gated one's output at its tokens.
ExpertGemm connect_down(Job& job, uint8_t* workspace) {
  ExpertGemm& gate_up = job.gate_up;
  const int width = job.down.channels;
  ExpertGemm down = gate_up;
  down.weights = job.down;
  down.ends_layer = true;
  down.by_pairs_per_row = Divisor(1);
  down.out = {workspace + job.pair_values, int64_t{2} * width, 1};
  job.combination.pair_values = {reinterpret_cast<const uint16_t*>(down.out.data), width, 1};
  down.tokens = job.hidden_values().rows_at(nullptr);
  if (job.hidden != Scratch::kAbsent) {
    down.tokens.data = workspace + job.hidden;
  } else {
    point_at_codes(job, workspace, job.quantized_hidden, down);
    gate_up.out_scales = down.token_scales.matrix<float>();
  }
  gate_up.out = as_bytes(down.tokens).matrix<uint8_t>();
  return down;
}

Status combine(const Job& job, const Launch& launch) {
  if constexpr (kBuiltWithCuda) {
    if (job.device.is_cuda())
      return launch_combine(job.gate_up.routing, job.combination, job.device, launch);
  }
  combine_on_cpu(job.gate_up.routing, job.combination);
  return {};
}

/// The routing is an input, so no GEMM may read it early until some kernel of this call has waited;
/// nor the table, until one after the sort has.
Status execute(Job& job, uint8_t* workspace, const Launch& launch) {
  ExpertGemm& gate_up = job.gate_up;
  const KernelRun kernels(launch);
  QUANTERN_TRY(job.sort(gate_up, workspace, kernels));
  ExpertGemm down = connect_down(job, workspace);
  const bool realigns = job.realigned != Scratch::kAbsent;
  if (realigns)
    QUANTERN_TRY(
        realign(gate_up.tokens, workspace + job.realigned, job.device, kernels.next(false)));
  if (job.quantized_x.present())
    QUANTERN_TRY(quantize_tokens(job, workspace, job.quantized_x, gate_up, kernels.next(false)));
  QUANTERN_TRY(job.multiply(gate_up, kernels.next(realigns || job.quantized_x.present())));
  if (job.quantized_hidden.present() && job.hidden != Scratch::kAbsent) {
    QUANTERN_TRY(quantize_tokens(job, workspace, job.quantized_hidden, down, kernels.next(true)));
  }
  QUANTERN_TRY(job.multiply(down, kernels.next(true)));
  return combine(job, kernels.last(true));
}

}  // namespace

Status workspace_size(const Moe& call, int64_t& bytes) { return size_workspace<Job>(call, bytes); }
Status run(const Moe& call, const WorkspaceAllocator& allocate) {
  return run_call<Job>(call, allocate);
}

}  // namespace quantern
