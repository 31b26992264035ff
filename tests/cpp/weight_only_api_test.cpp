// What only C++ callers of the weight-only ops can do. tests/python covers the ops themselves.
#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "quantern/weight_only.h"

namespace quantern {
namespace {

/// Eight channels of two columns. Channel n has the codes n and 15, and the zero point 1.
class WeightOnlyApi : public testing::Test {
 protected:
  static constexpr uint16_t kOne = 0x3F80;
  static constexpr uint16_t kTwo = 0x4000;
  /// 2 (n - 1) + 14 in BF16.
  static constexpr std::array<uint16_t, 8> kExpected{0x4140, 0x4160, 0x4180, 0x4190,
                                                     0x41A0, 0x41B0, 0x41C0, 0x41D0};

  AwqLinear awq() {
    return {.x = contiguous_view(x.data(), DType::kBFloat16, {1, 2}),
            .qweight = contiguous_view(qweight.data(), DType::kInt32, {2, 1}),
            .scales = contiguous_view(scales.data(), DType::kBFloat16, {1, 8}),
            .qzeros = contiguous_view(&qzeros, DType::kInt32, {1, 1}),
            .out = contiguous_view(out.data(), DType::kBFloat16, {1, 8})};
  }

  std::array<uint16_t, 2> x{kTwo, kOne};
  std::array<uint32_t, 2> qweight{0x75316420, 0xFFFFFFFF};
  std::array<uint16_t, 8> scales{kOne, kOne, kOne, kOne, kOne, kOne, kOne, kOne};
  uint32_t qzeros = 0x11111111;
  std::array<uint16_t, 8> out{};
};

TEST_F(WeightOnlyApi, RefusesAnEmptyAllocatorAsItDoesAnEmptyWorkspace) {
  const Status status = run(awq(), WorkspaceAllocator{});
  EXPECT_FALSE(status.ok());
  EXPECT_EQ(status.message(), run(awq()).message());
}

TEST_F(WeightOnlyApi, PacksAndMultiplies) {
  const AwqLinear call = awq();
  TensorView codes = contiguous_view(qweight.data(), DType::kInt32, {1, 2});
  StoredWeight stored{{codes, Packing::kAwq},
                      contiguous_view(scales.data(), DType::kBFloat16, {8, 1}),
                      CodeMatrix{call.qzeros, Packing::kAwq}};
  const WeightFormat format{WeightCode::kInt4, 8, 2, 128, DType::kBFloat16, true};
  std::array<int64_t, 2> shape{};
  ASSERT_EQ(packed_shape(format, shape).message(), "");
  std::vector<uint8_t> bytes(shape[0] * shape[1]);
  const PackedWeight packed{format,
                            contiguous_view(bytes.data(), DType::kUInt8, {shape[0], shape[1]})};
  ASSERT_EQ(pack(stored, packed).message(), "");
  ASSERT_EQ(run(WeightOnlyLinear{call.x, packed, {}, call.out}).message(), "");
  EXPECT_EQ(out, kExpected);

  EXPECT_EQ(unpack(packed, stored).code(), StatusCode::kInvalidArgument);
  stored.zero_points.reset();
  EXPECT_EQ(pack(stored, packed).message(),
            "zero_points is missing, but the format's has_zero_points says otherwise");
}

TEST_F(WeightOnlyApi, AsksForTheWorkspaceThatItNeeds) {
  int64_t bytes = 0;
  ASSERT_EQ(workspace_size(awq(), bytes).message(), "");
  std::vector<uint8_t> workspace(bytes);
  EXPECT_EQ(run(awq(), Workspace{workspace.data(), bytes - 1}).code(),
            StatusCode::kInvalidArgument);
  EXPECT_EQ(out, (std::array<uint16_t, 8>{}));
  ASSERT_EQ(run(awq(), Workspace{workspace.data(), bytes}).message(), "");
  EXPECT_EQ(out, kExpected);
}

TEST_F(WeightOnlyApi, RefusesAWeightPastTheLimits) {
  std::array<int64_t, 2> shape{};
  EXPECT_EQ(packed_shape({.channels = 1 << 20, .width = 1 << 20}, shape).message(),
            "the weight has shape [1048576, 1048576], expected at most 2^33 elements");
}

}  // namespace
}  // namespace quantern
