#include "ops/expert_job.h"

#include "portable/backends.h"

namespace quantern {

Status check_fp8_experts(const Argument& codes, const Argument& scales, int parts,
                         bool may_be_per_channel, ExpertWeights& weights) {
  QUANTERN_TRY(codes.check({DType::kFloat8E4M3}));
  QUANTERN_TRY(codes.check_rank(3));
  const TensorView& tensor = *codes.tensor;
  const auto [experts, rows, width] = std::array{tensor.shape[0], tensor.shape[1], tensor.shape[2]};
  const int row_step = parts == 2 ? 2 * kChunk : kVector;
  if (experts < 1 || experts > kMaxExperts || rows == 0 || rows > kMaxWidth ||
      rows % row_step != 0 || width == 0 || width % kChunk != 0) {
    return invalid_argument(codes.name, " has shape [", experts, ", ", rows, ", ", width,
                            "], expected 1 to ", kMaxExperts,
                            " experts, and positive multiples of ", row_step, " and ", kChunk,
                            " up to 2^24");
  }
  QUANTERN_TRY(codes.check_layout(rows_of(tensor).dense_for(tensor.device),
                                  "rows must be dense, and 16-byte aligned on a GPU"));
  weights.experts = static_cast<int>(experts);
  weights.parts = parts;
  weights.channels = static_cast<int>(rows / parts);
  weights.width = static_cast<int>(width);
  weights.codes = static_cast<uint8_t*>(tensor.data);
  weights.row_stride = tensor.strides[1];
  weights.part_stride = weights.channels * weights.row_stride;
  weights.expert_stride = experts > 1 ? tensor.strides[0] : 0;

  QUANTERN_TRY(scales.check({DType::kFloat32}));
  const TensorView& given = *scales.tensor;
  const bool per_channel = may_be_per_channel && given.rank == 3 && given.shape[1] == rows;
  const int64_t part_rows = per_channel ? weights.channels : ceil_div(weights.outputs(), kBlock);
  QUANTERN_TRY(
      scales.check_shape({experts, parts * part_rows, per_channel ? 1 : weights.blocks()}));
  weights.format =
      per_channel ? ExpertWeights::Format::kChannelFp8 : ExpertWeights::Format::kBlockFp8;
  weights.scales = {static_cast<const float*>(given.data), given.strides[1], given.strides[2]};
  weights.scale_expert_stride = given.strides[0];
  weights.scale_part_stride = part_rows * given.strides[1];
  return {};
}

Status ExpertJob::place_and_plan(const TensorView& out, const Routing& routing, int channels) {
  // The kernels number their items, each of at least one pair by 64 channels, in 32 bits.
  constexpr int64_t kMaxProducts = int64_t{1} << 36;
  if (int64_t{routing.pairs} * channels > kMaxProducts) {
    return invalid_argument(inputs[0].name, " gives the experts ", routing.pairs, " rows of ",
                            channels, " values, expected at most 2^36 values");
  }
  QUANTERN_TRY(check_placement(inputs, std::array{Argument{"out", &out}}));
  device = out.device;
  if (!device.is_cuda()) return {};
  request.pairs = routing.pairs;
  request.width = channels;
  if constexpr (kBuiltWithCuda) request.portable = device_facts(device).portable;
  plan = plan_experts(request);
  if (plan.finds_tiles) return {};
  const int64_t tiles = TileTable::most_tiles(routing.pairs, routing.experts, plan.tile_tokens);
  table_ = scratch.take(4 * (int64_t{routing.pairs} + 2) + tiles * int64_t{sizeof(ExpertTile)});
  return {};
}

Status ExpertJob::sort(ExpertGemm& gemm, uint8_t* workspace, const KernelRun& kernels) const {
  if constexpr (kBuiltWithCuda) {
    if (table_ == Scratch::kAbsent) return {};
    const Routing& routing = gemm.routing;
    TileTable& table = gemm.table;
    table.tiles = reinterpret_cast<ExpertTile*>(workspace + table_);
    table.count = reinterpret_cast<int*>(
        table.tiles + TileTable::most_tiles(routing.pairs, routing.experts, plan.tile_tokens));
    table.order = table.count + 1;
    return launch_sort(routing, plan.tile_tokens, table, device, kernels.next(false));
  }
  return {};
}

Status ExpertJob::multiply(const ExpertGemm& gemm, const Launch& launch) const {
  if constexpr (kBuiltWithCuda) {
    if (request.portable) {
      const Routing& routing = gemm.routing;
      const TokenTiles tiles{
          plan.tile_tokens,
          plan.finds_tiles
              ? routing.pairs
              : TileTable::most_tiles(routing.pairs, routing.experts, plan.tile_tokens),
          busy_experts(routing, request.load) * std::max(request.load / plan.tile_tokens, 1.0)};
      const PortableGemm portable = as_portable(gemm);
      return launch_portable(
          portable, plan_portable(portable, tiles, request.batch_invariant, device_facts(device)),
          device, launch);
    }
  }
  if constexpr (kBuiltForHopper) {
    if (device.is_cuda()) {
      if (!plan.swapped) return launch_expert_prefill(gemm, device, launch);
      const SwappedTiling tiling = plan_swapped(plan, gemm, request, device_facts(device));
      return (gemm.weights.packed() ? launch_packed_experts : launch_fp8_experts)(gemm, tiling,
                                                                                  device, launch);
    }
  }
  gemm_on_cpu(gemm);
  return {};
}

}  // namespace quantern
