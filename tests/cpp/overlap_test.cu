// With default options, a call is safe between kernels that misuse programmatic dependent launch.
#include "numerics/common.h"
#include "quantern/block_fp8.h"
#include "quantern/row_op.h"
#include "quantern/scaled.h"
#include "quantern/weight_only.h"
#include "race_fixture.cuh"
#include "runtime/checks.h"

namespace quantern {
namespace {

constexpr int kChannels = 1024;
constexpr int kFeatures = 2048;

class LaunchRace : public RaceTest {
 protected:
  struct Layer {
    int tokens;
    GpuMatrix<__nv_bfloat16> x{tokens, kFeatures, 0, 1};
    GpuMatrix<__nv_fp8_e4m3> a{tokens, kFeatures, 0, 100};
    GpuMatrix<float> a_scales{tokens, kFeatures / kBlock, 0.01F, 0.003F};
    GpuMatrix<__nv_fp8_e4m3> weight{kChannels, kFeatures, 0, 100};
    GpuMatrix<float> weight_scales{kChannels / kBlock, kFeatures / kBlock, 0.01F, 0.003F};
    GpuMatrix<float> token_scales{tokens, 1, 0.01F, 0.003F};
    GpuMatrix<float> channel_scales{kChannels, 1, 0.01F, 0.003F};
    GpuMatrix<__nv_bfloat16> unquantized{kChannels, kFeatures, 0, 1};
    /// Its scales are then finite.
    GpuMatrix<__nv_bfloat16> packed{kChannels * kFeatures / kBlock * 67 / 16, 8, 0, 1};
    GpuMatrix<int32_t> order{1, kFeatures, kFeatures / 2, kFeatures / 4};
    GpuMatrix<int32_t> qweight{kFeatures, kChannels / 8, 0, 1e8F};
    GpuMatrix<int32_t> qzeros{kFeatures / kBlock, kChannels / 8, 0, 1e8F};
    GpuMatrix<__nv_bfloat16> awq_scales{kFeatures / kBlock, kChannels, 0.01F, 0.003F};
    GpuMatrix<__nv_bfloat16> normed{tokens, kFeatures, 0, 1};
    GpuMatrix<__nv_bfloat16> out{tokens, kChannels, 0, 1};
    GpuMatrix<__nv_bfloat16> out_copy{tokens, kChannels, 0, 1};
    GpuMatrix<float> scratch{std::max(tokens, kChannels), kFeatures / 2, 0, 1};
  };

  enum class Op {
    kLinear,
    kGemm,
    kWeightOnly,
    kActOrder,
    kAwq,
    kScaledLinear,
    kScaledGemm,
    kUnquantized,
    kChain
  };

  Status call(const Layer& layer, Op op, Workspace scratch) const {
    const TensorView x = layer.x.view();
    const TensorView out = layer.out.view();
    const BlockFp8Weight weight{layer.weight.view(), layer.weight_scales.view()};
    PackedWeight packed{{WeightCode::kInt4, kChannels, kFeatures, kBlock, DType::kBFloat16, true},
                        contiguous_view(layer.packed.data(), DType::kUInt8,
                                        {int64_t(layer.packed.bytes() / 16), 16}, kGpu)};
    const ScaledWeight scaled{layer.weight.view(), layer.channel_scales.view()};
    const GemmOptions options{.launch = {stream_}};
    switch (op) {
      case Op::kLinear:
        return run(BlockFp8Linear{x, weight, out, false, options}, scratch);
      case Op::kGemm:
        return run(BlockFp8Gemm{layer.a.view(), layer.a_scales.view(), weight, out, options});
      case Op::kActOrder:
        packed.order = contiguous_view(layer.order.data(), DType::kInt32, {kFeatures}, kGpu);
        [[fallthrough]];
      case Op::kWeightOnly:
        return run(WeightOnlyLinear{x, packed, {}, out, options}, scratch);
      case Op::kAwq:
        return run(AwqLinear{x,
                             layer.qweight.view(),
                             layer.awq_scales.view(),
                             layer.qzeros.view(),
                             kBlock,
                             {},
                             out,
                             options},
                   scratch);
      case Op::kScaledLinear:
        return run(ScaledLinear{x, {}, {}, scaled, out, options}, scratch);
      case Op::kScaledGemm:
        return run(ScaledGemm{layer.a.view(), layer.token_scales.view(), {}, scaled, out, options});
      case Op::kUnquantized:
        return run(Linear{x, layer.unquantized.view(), {}, out, options});
      default:
        // As torch.ops.quantern.chain runs its steps. The last one loads its weights early.
        const auto step = [&](int index) { return Launch{stream_, Overlap{}.step(index, 3)}; };
        const TensorView normed = layer.normed.view();
        QUANTERN_TRY(run(WeightOnlyLinear{x, packed, {}, out, {false, step(0)}}));
        QUANTERN_TRY(run(RowOp{x, RmsNorm{}, normed, {}, step(1)}));
        return run(BlockFp8Linear{normed, weight, out, false, {false, step(2)}}, scratch);
    }
  }

  /// Runs `race(layer, call, expected)` for each op.
  template <class Race>
  void for_each_op(Race race) const {
    const Layer layer{GetParam()};
    const GpuMatrix<float> workspace(std::max(GetParam(), kChannels), kFeatures, 0, 1);
    for (int op = 0; op <= int(Op::kChain); ++op) {
      const auto launch = [&] {
        ASSERT_EQ(call(layer, Op(op), {workspace.data(), int64_t(workspace.bytes())}).message(),
                  "");
      };
      launch();
      race(layer, launch, layer.out.download());
    }
  }
};

TEST_P(LaunchRace, WaitsForEveryOperand) {
  for_each_op([&](const Layer& layer, auto launch, const std::vector<float>& expected) {
    const auto check = [&](const auto& operand) {
      layer.out.poison();
      write_late(operand, layer.scratch);
      launch();
      EXPECT_EQ(layer.out.download(), expected);
    };
    check(layer.x);
    check(layer.a);
    check(layer.a_scales);
    check(layer.weight);
    check(layer.weight_scales);
    check(layer.token_scales);
    check(layer.channel_scales);
    check(layer.unquantized);
    check(layer.packed);
    check(layer.order);
    check(layer.qweight);
    check(layer.qzeros);
    check(layer.awq_scales);
  });
}

TEST_P(LaunchRace, LeavesItsOutputToAnEarlierReader) {
  for_each_op([&](const Layer& layer, auto launch, const std::vector<float>& expected) {
    cudaMemset(layer.out.data(), 0, layer.out.bytes());
    copy(layer.out_copy.data(), layer.out.data(), layer.out.bytes(), kLongDelay);
    launch();
    EXPECT_EQ(layer.out_copy.download(), std::vector<float>(expected.size()));
    EXPECT_EQ(layer.out.download(), expected);
  });
}

TEST_P(LaunchRace, HoldsBackASuccessorThatNeverWaits) {
  for_each_op([&](const Layer& layer, auto launch, const std::vector<float>& expected) {
    layer.out.poison();
    // Keeps the stream busy until both of the next launches are queued.
    copy(nullptr, nullptr, 0, kLongDelay);
    launch();
    copy(layer.out_copy.data(), layer.out.data(), layer.out.bytes(), 0);
    EXPECT_EQ(layer.out_copy.download(), expected);
  });
}

INSTANTIATE_TEST_SUITE_P(Tokens, LaunchRace, testing::Values(1, 16, 32, 64, 300, 2048));

}  // namespace
}  // namespace quantern
