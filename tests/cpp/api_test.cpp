// What only C++ callers can get wrong. tests/python covers the ops themselves.
#include <gtest/gtest.h>

#include <array>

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
    EXPECT_NE(status.message().find(text), std::string::npos) << status.message();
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

TEST(Architecture, OnlyHopperIsAccepted) {
  EXPECT_TRUE(check_architecture({0}, {.compute_capability = 90}).ok());
  const Status status = check_architecture({1}, {.compute_capability = 89});
  EXPECT_EQ(status.code(), StatusCode::kUnsupported);
  EXPECT_EQ(status.message(),
            "cuda:1 has compute capability 8.9, but this Quantern has code for 9.0 (Hopper) only");
}

}  // namespace
}  // namespace quantern
