// With default options, a call is safe between kernels that misuse programmatic dependent launch.
#include "numerics/common.h"
#include "quantern/block_fp8.h"
#include "race_fixture.cuh"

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
    GpuMatrix<__nv_bfloat16> out{tokens, kChannels, 0, 1};
    GpuMatrix<__nv_bfloat16> out_copy{tokens, kChannels, 0, 1};
    GpuMatrix<float> scratch{std::max(tokens, kChannels), kFeatures / 2, 0, 1};
  };

  void call(const Layer& layer, bool linear, const GpuMatrix<float>& workspace) const {
    const BlockFp8Weight weight{layer.weight.view(), layer.weight_scales.view()};
    const GemmOptions options{.launch = {stream_}};
    const Workspace scratch{workspace.data(), int64_t(workspace.bytes())};
    const Status status =
        linear
            ? run(BlockFp8Linear{layer.x.view(), weight, layer.out.view(), false, options}, scratch)
            : run(BlockFp8Gemm{layer.a.view(), layer.a_scales.view(), weight, layer.out.view(),
                               options});
    ASSERT_TRUE(status.ok()) << status.message();
  }

  /// Runs `race(layer, call, expected)` for the linear and for the GEMM.
  template <class Race>
  void for_each_op(Race race) const {
    const Layer layer{GetParam()};
    const GpuMatrix<float> workspace(GetParam(), kFeatures, 0, 1);
    for (const bool linear : {true, false}) {
      const auto launch = [&] { call(layer, linear, workspace); };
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
