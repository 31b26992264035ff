#include "gemm/plan.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "gemm/schedule.h"

namespace quantern {
namespace {

constexpr DeviceFacts kH100{90, 132, 232448, 3352320, {0, 132, 66, 39, 30, 22, 17, 15, 15}};
constexpr DeviceFacts kFewerSms{90, 114, 232448, 2039040, {0, 114, 57, 35, 26, 19, 16, 13, 12}};
constexpr DeviceFacts kSmallPartition{90, 6, 232448, 419040, {0, 6, 3, 2, 1, 1, 1, 0, 0}};
constexpr int kRegistersPerScheduler = 16384;
/// The smallest and the largest records of each kind.
constexpr std::array<OperandFormat, 6> kWeightOnlyFormats{{{WeightKind::kPacked, 67},
                                                           {WeightKind::kPacked, 84},
                                                           {WeightKind::kPacked, 128},
                                                           {WeightKind::kPacked, 148},
                                                           {WeightKind::kAwq, 71},
                                                           {WeightKind::kAwq, 80}}};

/// Extents are log-uniform, so small and ragged ones are as common as large ones.
std::vector<GemmShape> random_shapes(int count) {
  std::mt19937 random(0);
  const auto up_to = [&](int bits) {
    return static_cast<int>(std::exp2(std::uniform_real_distribution<>(0, bits)(random)));
  };
  std::vector<GemmShape> shapes{{1, 1, 1},
                                {1, 1 << 24, 1},
                                {3, 64, 1 << 17},
                                {1 << 22, 8, 2},
                                {1, 1 << 24, 1, 0, kWeightOnlyFormats[0]},
                                {3, 64, 1 << 17, 0, kWeightOnlyFormats[3]},
                                {512, 1 << 24, 1, 0, kWeightOnlyFormats[5]}};
  while (std::ssize(shapes) < count) {
    GemmShape shape{up_to(13), up_to(16), up_to(9), up_to(7) - 1};
    if (random() % 2 == 0) {
      shape.n_offset = 0;
      shape.format = kWeightOnlyFormats[random() % kWeightOnlyFormats.size()];
    } else if (random() % 2 == 0) {
      shape.n_offset = 0;
      shape.format.kind =
          std::array{WeightKind::kFp8, WeightKind::kInt8, WeightKind::k16Bit}[random() % 3];
      shape.follows_quantizer = shape.format.scales_totals() && random() % 3 > 0;
    }
    shape.straddles = shapes.size() % 4 == 0;
    shapes.push_back(shape);
  }
  return shapes;
}

void check_k_split(int steps, int splits, int least_steps) {
  const KSplit split(steps, splits);
  int next = 0;
  for (int rank = 0; rank < splits; ++rank) {
    ASSERT_EQ(split.first(rank), next);
    ASSERT_GE(split.count(rank), least_steps);
    next += split.count(rank);
  }
  ASSERT_EQ(next, steps);
}

/// `origins` must be exactly the grid of tiles that starts at channel `-lead`.
void check_coverage(const std::vector<TileOrigin>& origins, const GemmShape& shape, int tile_tokens,
                    int tile_channels, int lead) {
  const int rows = ceil_div(shape.tokens, tile_tokens);
  const int columns = ceil_div(shape.channels + lead, tile_channels);
  std::vector<int> visits(static_cast<size_t>(rows) * columns);
  for (const TileOrigin origin : origins) {
    ASSERT_EQ(origin.token % tile_tokens, 0);
    ASSERT_EQ((origin.channel + lead) % tile_channels, 0);
    ++visits.at((origin.channel + lead) / tile_channels * rows + origin.token / tile_tokens);
  }
  ASSERT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
}

void check_decode_resources(const DecodeTiling& tiling, int k_blocks, const DeviceFacts& device) {
  const int least_depth = std::min(tiling.steps(k_blocks), 2);
  ASSERT_LE(tiling.columns(), tiling.format.max_decode_columns());
  ASSERT_LE(DecodeLayout(tiling, k_blocks).bytes, tiling.shared_bytes);
  ASSERT_LE(tiling.shared_bytes, device.shared_bytes_per_cta);
  ASSERT_LE(ceil_div(tiling.threads(), kWarpgroupSize) * kWarpSize *
                tiling.format.decode_registers(tiling.columns()),
            kRegistersPerScheduler);
  ASSERT_GE(tiling.weight_steps, least_depth);
  ASSERT_GE(tiling.token_steps, least_depth);
  // A loader that looked further back than its ring would wait on a barrier's later phase.
  ASSERT_TRUE(tiling.window_steps >= 1 && tiling.window_steps <= tiling.weight_steps);
}

void check(const DecodeTiling& tiling, const PlanRequest& request, const DeviceFacts& device) {
  const GemmShape& shape = request.shape;
  check_decode_resources(tiling, shape.k_blocks, device);
  ASSERT_EQ(tiling.channels % shape.format.channel_step(), 0);
  if (shape.format.in_registers()) {
    ASSERT_TRUE(tiling.tokens % 2 == 0 || tiling.tokens == 1);
    ASSERT_EQ(tiling.serial_blocks, 1);
    ASSERT_FALSE(tiling.quantizes);
  } else {
    ASSERT_TRUE(tiling.stacked_blocks == 1 || tiling.stacked_blocks * tiling.channels <= kMmaRows);
    ASSERT_TRUE(tiling.serial_blocks == 1 || (tiling.slices() == 1 && tiling.splits == 1));
    ASSERT_TRUE(tiling.tokens >= 8 || tiling.stacked_blocks * tiling.tokens <= 8);
    ASSERT_TRUE(!tiling.quantizes || request.may_quantize);
    ASSERT_TRUE(!tiling.quantizes || can_quantize(shape.format, tiling.columns()));
  }
  ASSERT_GT(device.resident_clusters[tiling.splits], 0);
  check_k_split(ceil_div(shape.k_blocks, tiling.blocks_per_step()), tiling.splits, 1);

  const DecodeSchedule schedule(tiling, shape.tokens, shape.channels);
  ASSERT_TRUE(schedule.tiles() <= tiling.clusters && tiling.clusters <= 65535);
  ASSERT_TRUE(!tiling.repeats || tiling.clusters <= 2 * schedule.tiles());
  std::vector<TileOrigin> origins(schedule.tiles());
  for (int tile = 0; tile < schedule.tiles(); ++tile) origins[tile] = schedule.origin(tile);
  check_coverage(origins, shape, tiling.tokens, tiling.channels, 0);
}

void check(const PrefillTiling& tiling, const PlanRequest& request, const DeviceFacts& device) {
  const GemmShape& shape = request.shape;
  const PrefillTile tile = tiling.tile();
  const PrefillSchedule schedule(tiling, shape.tokens, shape.channels, shape.n_offset);
  ASSERT_LE(PrefillLayout(tile, shape.format).bytes, device.shared_bytes_per_cta);
  ASSERT_EQ(tile.stages % tile.k_groups(), 0);
  ASSERT_EQ((shape.n_offset - schedule.lead()) % tile.scale_run(), 0);
  ASSERT_EQ(std::max(-schedule.lead(), 0), tiling.first_channel);
  ASSERT_TRUE(tiling.clusters >= 1 && tiling.clusters <= schedule.tiles());
  if (tiling.splits > 1 || tile.k_groups() > 1) {
    ASSERT_EQ(tiling.clusters, schedule.tiles());
  }
  ASSERT_FALSE(tiling.paired && tiling.splits > 1);
  check_k_split(shape.k_blocks, tiling.splits, tile.k_groups());

  std::vector<TileOrigin> origins;
  for (int index = 0; index < schedule.tiles() * (tiling.paired ? 2 : 1); ++index) {
    const TileOrigin origin = schedule.origin(index % schedule.tiles(), index / schedule.tiles());
    if (origin.token < shape.tokens) origins.push_back(origin);
  }
  check_coverage(origins, shape, tile.tokens, tile.channels, schedule.lead());
}

void check(const PackedPrefillTiling& tiling, const PlanRequest& request,
           const DeviceFacts& device) {
  const GemmShape& shape = request.shape;
  const PackedPrefillTile tile = tiling.tile();
  const PackedPrefillLayout layout(tile, shape.format, device.shared_bytes_per_cta);
  const PrefillSchedule schedule(tiling, shape.tokens, shape.channels);
  ASSERT_LT(tiling.variant, packed_prefill_variants(shape.format.kind));
  ASSERT_LE(layout.bytes, device.shared_bytes_per_cta);
  ASSERT_TRUE(layout.weights.stages >= 2 && layout.tokens.stages >= 3);
  ASSERT_TRUE(tiling.clusters >= 1 && tiling.clusters <= schedule.tiles());

  std::vector<TileOrigin> origins;
  for (int index = 0; index < schedule.tiles() * tiling.cluster_size(); ++index) {
    const TileOrigin origin = schedule.origin(index % schedule.tiles(), index / schedule.tiles());
    if (origin.channel < shape.channels) origins.push_back(origin);
  }
  check_coverage(origins, shape, tile.tokens, tile.channels, -tiling.first_channel);
}

void check_with_head(const PlanRequest& request, const DeviceFacts& device) {
  const auto head_after_checking = [&](const PlanRequest& part) {
    const GemmPlan plan = plan_gemm(part, device);
    std::visit([&](const auto& tiling) { check(tiling, part, device); }, plan);
    return head_of(plan, part);
  };
  if (const auto head = head_after_checking(request)) {
    ASSERT_LT(head->shape.channels, request.shape.channels);
    ASSERT_FALSE(head_after_checking(*head).has_value());
  }
}

/// What decides the order of an output's sum: stacked blocks, K groups and splits.
std::tuple<int, int, int> sum_order(const GemmPlan& plan) {
  if (const auto* decode = std::get_if<DecodeTiling>(&plan)) {
    return {decode->stacked_blocks, decode->k_groups, decode->splits};
  }
  if (std::holds_alternative<PackedPrefillTiling>(plan)) return {1, 1, 1};
  const auto& prefill = std::get<PrefillTiling>(plan);
  return {1, prefill.tile().k_groups(), prefill.splits};
}

/// Those of the head, if there is one, and of the rest; and the channels of each.
auto sum_orders(const PlanRequest& request) {
  const GemmPlan plan = plan_gemm(request, kH100);
  std::map<int, std::tuple<int, int, int>> orders{{request.shape.channels, sum_order(plan)}};
  if (const auto head = head_of(plan, request))
    orders[head->shape.channels] = sum_order(plan_gemm(*head, kH100));
  return orders;
}

TEST(Plan, FitsTheDeviceAndCoversEachOutputOnce) {
  int mode = 0;
  for (const DeviceFacts& device : {kH100, kFewerSms, kSmallPartition}) {
    for (const GemmShape& shape : random_shapes(20001)) {
      ++mode;
      const PlanRequest request{
          shape, mode % 7 == 0, mode % 2 == 0, {mode % 3 > 0, mode % 5 > 1}, mode % 4 == 0};
      check_with_head(request, device);
      ASSERT_FALSE(HasFailure()) << shape.tokens << " x " << shape.channels << " x "
                                 << shape.k_blocks << " blocks on " << device.sm_count << " SMs";
    }
  }
}

TEST(Plan, OverlapAndFusionKeepTheOrderOfSums) {
  for (const GemmShape& shape : random_shapes(5000)) {
    const auto expected = sum_orders({.shape = shape});
    ASSERT_EQ(sum_orders({shape, false, true, {}}), expected);
    ASSERT_EQ(sum_orders({shape, false, true, {true, true}}), expected);
    ASSERT_EQ(sum_orders({.shape = shape, .may_quantize = true, .static_scale = true}), expected);
  }
}

void check_invariant(const GemmPlan& plan, OperandFormat format) {
  ASSERT_EQ(sum_order(plan), std::tuple(1, 1, 1));
  const auto* decode = std::get_if<DecodeTiling>(&plan);
  if (decode != nullptr && format.in_registers()) {
    ASSERT_GT(decode->columns(), kMaxScaledSumColumns);
  }
}

TEST(Plan, BatchInvariantSumsBlocksInSequence) {
  for (const GemmShape& shape : random_shapes(5000)) {
    const PlanRequest request{shape, true, true, {}};
    const GemmPlan plan = plan_gemm(request, kH100);
    check_invariant(plan, shape.format);
    if (const auto head = head_of(plan, request))
      check_invariant(plan_gemm(*head, kH100), shape.format);
    ASSERT_FALSE(HasFailure());
  }
}

/// test_heads.py runs this shape.
TEST(Plan, AHeadTakesWhatWouldStartAnotherWave) {
  using enum WeightKind;
  for (const OperandFormat format : {OperandFormat{kBlockFp8},
                                     {kFp8},
                                     {kInt8},
                                     {k16Bit},
                                     {kPacked, 67},
                                     {kPacked},
                                     {kAwq, 71}}) {
    const int blocks = format.kind == k16Bit ? 96 : 48;
    const PlanRequest request{{1000, 6432, blocks, 0, format}};
    EXPECT_TRUE(head_of(plan_gemm(request, kH100), request).has_value());
  }
}

TEST(Plan, AStaticScaleKeepsMoreTokensInOneKernel) {
  PlanRequest request{.shape = {4, 2048, 6, 0, {WeightKind::kFp8}}, .may_quantize = true};
  EXPECT_FALSE(quantizes(plan_gemm(request, kH100)));
  request.static_scale = true;
  EXPECT_TRUE(quantizes(plan_gemm(request, kH100)));
}

/// test_scaled.py runs these shapes.
TEST(Plan, AWideLayerFindsItsTokensScalesInTheKernel) {
  for (const WeightKind kind : {WeightKind::kFp8, WeightKind::kInt8}) {
    for (const auto& [tokens, blocks] : {std::pair{3, 8}, {7, 4}, {13, 1}}) {
      const GemmShape shape{tokens, 31000, blocks, 0, {kind}};
      EXPECT_TRUE(quantizes(plan_gemm({.shape = shape, .may_quantize = true}, kH100)));
    }
  }
}

TEST(Plan, SelectsEveryCompiledVariant) {
  std::set<std::tuple<WeightKind, int, bool>> decode;
  std::set<std::pair<WeightKind, int>> prefill;
  std::set<std::pair<WeightKind, int>> packed_prefill;
  for (const GemmShape& shape : random_shapes(20000)) {
    const GemmPlan plan = plan_gemm({.shape = shape,
                                     .may_quantize = shape.channels % 2 == 0,
                                     .static_scale = shape.channels % 4 == 0},
                                    kH100);
    if (const auto* tiling = std::get_if<DecodeTiling>(&plan)) {
      decode.emplace(shape.format.kind, tiling->columns(), tiling->quantizes);
    } else if (shape.format.in_registers()) {
      packed_prefill.emplace(shape.format.kind, std::get<PackedPrefillTiling>(plan).variant);
    } else {
      prefill.emplace(shape.format.kind, std::get<PrefillTiling>(plan).variant);
    }
  }
  EXPECT_EQ(decode.size(), 5 * 3 + 2 * 2 + 2 * 8);
  EXPECT_EQ(prefill.size(), 4 * kPrefillTiles.size());
  EXPECT_EQ(packed_prefill.size(),
            kPackedPrefillTiles.size() + packed_prefill_variants(WeightKind::kAwq));
}

TEST(Overlap, StaysInsideARun) {
  const Overlap safe;
  EXPECT_TRUE(!safe.step(0, 3).early_weights && safe.step(0, 3).early_successor);
  EXPECT_TRUE(safe.step(1, 3).early_weights && safe.step(1, 3).early_successor);
  EXPECT_TRUE(safe.step(2, 3).early_weights && !safe.step(2, 3).early_successor);
  EXPECT_TRUE(!safe.step(0, 1).early_weights && !safe.step(0, 1).early_successor);
}

}  // namespace
}  // namespace quantern
