// Portable plans for random problems, with no GPU.
#include <gtest/gtest.h>

#include <bit>
#include <random>

#include "portable/plan.h"

namespace quantern {
namespace {

constexpr std::array<DeviceFacts, 3> kCards{{{80, 108, 163 * 1024, 2000000},
                                             {86, 20, kLeastSharedBytes, 200000},
                                             {100, 148, 227 * 1024, 8000000}}};

PortableGemm random_gemm(std::mt19937& random) {
  const auto up_to = [&](unsigned bits) {
    return static_cast<int>(1 + random() % (1U << (random() % bits)));
  };
  PortableGemm gemm{.weights = {.parts = up_to(2), .channels = up_to(18), .width = 16 * up_to(12)},
                    .out = {.tokens = up_to(16)}};
  if (random() % 2 == 0) {
    gemm.weights.format = ExpertWeights::Format::kPacked;
    gemm.weights.layout =
        PackedLayout({static_cast<WeightCode>(random() % 3), gemm.weights.channels,
                      gemm.weights.width, 32 << (random() % 3), DType::kFloat32});
  }
  return gemm;
}

TEST(PortablePlan, CoversItsProblemAndFitsEveryCard) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 30000; ++trial) {
    const PortableGemm gemm = random_gemm(random);
    const DeviceFacts& card = kCards[trial % kCards.size()];
    const bool invariant = trial % 2 == 0;
    const PortableTiling tiling =
        plan_portable(gemm, TokenTiles::dense(gemm.out.tokens), invariant, card);
    ASSERT_LE(tiling.shared_bytes(), card.shared_bytes_per_cta);
    ASSERT_GE(tiling.stages, 2);
    ASSERT_LE(tiling.stages, kMaxPortableStages);
    ASSERT_TRUE(std::has_single_bit<unsigned>(tiling.warps()));
    ASSERT_LE(tiling.warps(), kMaxPortableWarps);
    ASSERT_TRUE(!invariant || tiling.k_groups * tiling.splits == 1);
    ASSERT_TRUE(tiling.splits == 1 || tiling.k_groups == 1);
    ASSERT_EQ(tiling.splits, ceil_div(gemm.weights.blocks(), tiling.split_blocks));
    ASSERT_LE(partial_bytes(gemm, tiling), card.sm_count << 16);
    ASSERT_GE(tiling.token_tiles * tiling.columns, gemm.out.tokens);
    ASSERT_GE(tiling.token_rows, std::min(gemm.out.tokens, tiling.columns));
    ASSERT_GE(tiling.channel_tiles * (tiling.strips / gemm.weights.parts) * kStripChannels,
              gemm.weights.channels);
  }
}

TEST(PortablePlan, QuantizingKeepsTheOrderOfSums) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 10000; ++trial) {
    PortableGemm gemm = random_gemm(random);
    if (gemm.weights.packed() || gemm.weights.width > kMaxResidentWidth) continue;
    gemm.out.tokens = 1;
    const DeviceFacts& card = kCards[trial % kCards.size()];
    const PortableTiling plain = plan_portable(gemm, TokenTiles::dense(1), false, card);
    gemm.quantizes = true;
    const PortableTiling fused = plan_portable(gemm, TokenTiles::dense(1), false, card);
    ASSERT_EQ(fused.k_groups, plain.k_groups);
    ASSERT_EQ(fused.split_blocks, plain.split_blocks);
    ASSERT_GE(fused.stages, 2);
    ASSERT_LE(fused.shared_bytes(), card.shared_bytes_per_cta);
  }
}

}  // namespace
}  // namespace quantern
