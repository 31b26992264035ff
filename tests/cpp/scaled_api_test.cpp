// What only C++ callers of the scaled ops can do. tests/python covers the ops themselves.
#include <gtest/gtest.h>

#include <array>

#include "quantern/scaled.h"

namespace quantern {
namespace {

TEST(ScaledApi, AsksForTheWorkspaceThatItNeeds) {
  // In BF16. With a scale of 1 and a zero point of -128, the codes are 127 and -125.
  std::array<uint16_t, 16> x{0x437F, 0x4040};
  std::array<int8_t, 16> codes{1, -5};
  float scale = 0.5F;
  int32_t sum = -4;
  uint16_t out = 0;
  ScaledLinear call{.x = contiguous_view(x.data(), DType::kBFloat16, {1, 16}),
                    .weight = {contiguous_view(codes.data(), DType::kInt8, {1, 16}),
                               contiguous_view(&scale, DType::kFloat32, {1}),
                               contiguous_view(&sum, DType::kInt32, {1})},
                    .out = contiguous_view(&out, DType::kBFloat16, {1, 1})};
  int64_t bytes = 0;
  ASSERT_EQ(workspace_size(call, bytes).message(), "");
  EXPECT_EQ(bytes, 16 + 4 + 4);

  alignas(16) std::array<uint8_t, 24> scratch{};
  EXPECT_EQ(run(call, {scratch.data(), 23}).code(), StatusCode::kInvalidArgument);
  EXPECT_EQ(out, 0);
  ASSERT_EQ(run(call, {scratch.data(), 24}).message(), "");
  EXPECT_EQ(out, 0x42F0);  // (255 - 15) / 2

  call.input_scale = call.weight.scales;
  call.weight.sums.reset();
  ASSERT_EQ(workspace_size(call, bytes).message(), "");
  EXPECT_EQ(bytes, 16);
}

}  // namespace
}  // namespace quantern
