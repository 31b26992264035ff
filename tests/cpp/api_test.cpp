// What only C++ callers can get wrong. tests/python covers the ops themselves.
#include <gtest/gtest.h>

#include <array>
#include <thread>

#include "gemm/plan.h"
#include "quantern/block_fp8.h"
#include "runtime/device.h"

namespace quantern {
namespace {

constexpr uint8_t kFp8One = 0x38;
constexpr uint16_t kBFloat16One = 0x3F80;
constexpr uint16_t kUnwritten = 0xFFFF;

/// 16 ones times 2 x 16 ones, with weight scale 2.
class Api : public testing::Test {
 protected:
  Api() {
    x_.fill(kBFloat16One);
    codes_.fill(kFp8One);
  }

  BlockFp8Linear call() {
    return {.x = contiguous_view(x_.data(), DType::kBFloat16, {1, 16}),
            .weight = {contiguous_view(codes_.data(), DType::kFloat8E4M3, {2, 16}),
                       contiguous_view(&scale_, DType::kFloat32, {1, 1})},
            .out = contiguous_view(out_.data(), DType::kBFloat16, {1, 2})};
  }
  Workspace workspace(int64_t bytes) { return {scratch_.data(), bytes}; }
  [[nodiscard]] uint16_t last_output() const { return out_[1]; }

  void expect_refusal(const Status& status, const std::string& text) const {
    EXPECT_EQ(status.code(), StatusCode::kInvalidArgument);
    EXPECT_TRUE(status.message().contains(text)) << status.message();
    EXPECT_EQ(last_output(), kUnwritten);
  }

 private:
  alignas(16) std::array<uint16_t, 16> x_{};
  alignas(16) std::array<uint8_t, 32> codes_{};
  alignas(16) std::array<uint8_t, 32> scratch_{};
  std::array<uint16_t, 2> out_{kUnwritten, kUnwritten};
  float scale_ = 2;
};

TEST_F(Api, RunsWithTheWorkspaceThatItAsksFor) {
  int64_t bytes = 0;
  ASSERT_TRUE(workspace_size(call(), bytes).ok());
  EXPECT_EQ(bytes, 16 + 4);
  ASSERT_TRUE(run(call(), workspace(bytes)).ok());
  EXPECT_EQ(last_output(), 0x4200);  // 32
}

TEST_F(Api, RefusesASmallWorkspace) {
  expect_refusal(run(call(), workspace(19)), "workspace has 19 bytes");
}

TEST_F(Api, RefusesAWorkspaceOverAnArgument) {
  const BlockFp8Linear linear = call();
  expect_refusal(run(linear, {linear.x.data, 32}), "workspace overlaps x");
}

TEST_F(Api, RefusesViewsThatTorchCannotMake) {
  BlockFp8Linear linear = call();
  linear.x.data = nullptr;
  expect_refusal(run(linear, workspace(32)), "x has address 0");
  linear = call();
  linear.out.strides[1] = -1;
  expect_refusal(run(linear, workspace(32)), "strides must not be negative");
  linear = call();
  linear.x.rank = 9;
  expect_refusal(run(linear, workspace(32)), "x has 9 dimensions");
}

TEST_F(Api, ThreadsShareOnlyTheirInputs) {
  const auto work = [&] {
    constexpr DeviceFacts kCard{90, 132, 232448, 3352320, {0, 132, 66, 39, 30, 22, 17, 15, 15}};
    alignas(16) std::array<uint8_t, 32> scratch{};
    std::array<uint16_t, 2> out{};
    BlockFp8Linear own = call();
    own.out.data = out.data();
    for (int tokens = 1; tokens <= 50; ++tokens) {
      EXPECT_TRUE(run(own, Workspace{scratch.data(), scratch.size()}).ok());
      EXPECT_EQ(out[1], 0x4200);  // 32
      const PlanRequest request{.shape = {tokens, 4096, 32}};
      EXPECT_EQ(remembered_plan(request, {0}, kCard).index(), plan_gemm(request, kCard).index());
    }
  };
  std::array<std::jthread, 8> threads;
  for (std::jthread& thread : threads) thread = std::jthread(work);
}

TEST(Architecture, OnlyHopperTakesItsOwnKernels) {
  for (const auto& [card, code] : {std::pair{80, 80}, {86, 80}, {89, 89}, {90, 90}, {120, 120}}) {
    DeviceFacts facts{.compute_capability = card};
    ASSERT_TRUE(fit_to_build({0}, code, facts).ok());
    EXPECT_EQ(facts.portable, card != 90);
    EXPECT_EQ(facts.has_clusters, card >= 90);
  }
}

TEST(Architecture, RefusalsSayWhatIsSupported) {
  DeviceFacts facts{.compute_capability = 75};
  const Status status = fit_to_build({1}, 0, facts);
  EXPECT_EQ(status.code(), StatusCode::kUnsupported);
  EXPECT_EQ(status.message(),
            "cuda:1 has compute capability 7.5, expected 8.0 or later, or CPU tensors");
  facts.compute_capability = 110;
  EXPECT_TRUE(fit_to_build({0}, 0, facts).message().ends_with("QUANTERN_ARCHITECTURES=110"));
  EXPECT_TRUE(check_driver(13010).ok());
  EXPECT_EQ(check_driver(12080).message(),
            "the NVIDIA driver runs CUDA 12.8, expected 13.0 or later, which came with driver 580");
}

}  // namespace
}  // namespace quantern
