#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "moe/plan.h"
#include "quantern/moe.h"

namespace quantern {
namespace {

constexpr DeviceFacts kH100{90, 132, 232448};

TEST(ExpertPlan, EverySwappedTilingFitsAndHasStagesForItsLoaders) {
  std::mt19937 random(0);
  const auto up_to = [&](double bits) {
    return static_cast<int>(std::exp2(std::uniform_real_distribution<>(0, bits)(random)));
  };
  for (int trial = 0; trial < 20000; ++trial) {
    const int tokens = up_to(12);
    const int top_k = up_to(5);
    ExpertGemm gemm;
    gemm.routing.pairs = tokens * top_k;
    gemm.routing.experts = gemm.routing.routed_experts = up_to(std::log2(kMaxExperts + 1));
    gemm.weights = {
        .parts = 1 + trial % 2, .channels = kChunk * up_to(10), .width = kBlock * up_to(6)};
    if (trial % 3 == 0) {
      gemm.weights.format = ExpertWeights::Format::kPacked;
      gemm.weights.layout =
          PackedLayout({WeightCode::kInt4, gemm.weights.channels, gemm.weights.width,
                        32 << trial / 3 % 3, DType::kFloat16, true});
    }
    const ExpertRequest request{
        .packed = gemm.weights.packed(),
        .pairs = gemm.routing.pairs,
        .tokens = tokens,
        .load = static_cast<double>(gemm.routing.pairs) / gemm.routing.experts,
        .may_quantize = trial % 5 > 0,
        .batch_invariant = trial % 7 == 0};
    const ExpertPlan plan = plan_experts(request);
    if (!plan.swapped) continue;

    const SwappedTiling tiling = plan_swapped(plan, gemm, request, kH100);
    const int ctas_per_sm = (tiling.shares_sm ? 2 : 1) * tiling.ctas / kH100.sm_count;
    ASSERT_LE(SwappedLayout(tiling, gemm).bytes, tiling.shared_bytes);
    ASSERT_LE(ctas_per_sm * tiling.shared_bytes, kH100.shared_bytes_per_cta);
    ASSERT_GE(tiling.stages, 4);
    ASSERT_EQ(tiling.stages % kExpertLoaderWarps, 0);
    ASSERT_GE(tiling.window, 1);
    ASSERT_LE(tiling.window * kExpertLoaderWarps, tiling.stages);
    ASSERT_EQ(tiling.half % kWarpRows, 0);
    ASSERT_LE(tiling.k_groups * tiling.half, kMmaRows);
    ASSERT_LE(tiling.k_groups, request.batch_invariant ? 1 : gemm.weights.blocks());
  }
}

}  // namespace
}  // namespace quantern
