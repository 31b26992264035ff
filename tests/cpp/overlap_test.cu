// With default options, a call is safe between kernels that misuse programmatic dependent launch.
#include "gpu_fixture.cuh"
#include "numerics/common.h"
#include "quantern/block_fp8.h"

namespace quantern {
namespace {

constexpr int kChannels = 1024;
constexpr int kFeatures = 2048;

/// Releases its successor at once, never waits for its predecessor, and copies only after a delay.
__global__ void reckless_copy(void* target, const void* source, size_t bytes, int delay_cycles) {
  cudaTriggerProgrammaticLaunchCompletion();
  for (const long long start = clock64(); clock64() - start < delay_cycles;) {
  }
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < bytes / 4;
       i += gridDim.x * blockDim.x) {
    static_cast<int*>(target)[i] = static_cast<const volatile int*>(source)[i];
  }
}

/// The parameter is the number of tokens, which selects the kernels.
class LaunchRace : public GpuTest, public testing::WithParamInterface<int> {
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

  void SetUp() override {
    GpuTest::SetUp();
    if (!IsSkipped()) ASSERT_EQ(cudaStreamCreate(&stream_), cudaSuccess);
  }
  void TearDown() override {
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  void copy(void* target, const void* source, size_t bytes, int delay_cycles) const {
    cudaLaunchAttribute attributes[] = {
        {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
         .val = {.programmaticStreamSerializationAllowed = 1}},
        {.id = cudaLaunchAttributePreferredSharedMemoryCarveout,
         .val = {.sharedMemCarveout = cudaSharedmemCarveoutMaxShared}}};
    const cudaLaunchConfig_t config{8, 256, 0, stream_, attributes, 2};
    ASSERT_EQ(cudaLaunchKernelEx(&config, reckless_copy, target, source, bytes, delay_cycles),
              cudaSuccess);
  }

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

  static constexpr int kLongDelay = 1 << 20;

 private:
  cudaStream_t stream_ = nullptr;
};

TEST_P(LaunchRace, WaitsForEveryOperand) {
  for_each_op([&](const Layer& layer, auto launch, const std::vector<float>& expected) {
    const auto write_late = [&](const auto& operand) {
      cudaMemcpy(layer.scratch.data(), operand.data(), operand.bytes(), cudaMemcpyDeviceToDevice);
      operand.poison();
      layer.out.poison();
      copy(operand.data(), layer.scratch.data(), operand.bytes(), kLongDelay);
      launch();
      EXPECT_EQ(layer.out.download(), expected);
    };
    write_late(layer.x);
    write_late(layer.a);
    write_late(layer.a_scales);
    write_late(layer.weight);
    write_late(layer.weight_scales);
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
