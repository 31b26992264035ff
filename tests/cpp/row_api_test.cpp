// What only C++ callers of the row ops can do. tests/python covers the ops themselves.
#include <gtest/gtest.h>

#include <array>

#include "quantern/row_op.h"

namespace quantern {
namespace {

class RowApi : public testing::Test {
 protected:
  RowOp call() {
    const QuantizedTensor result{.codes = contiguous_view(codes.data(), DType::kInt8, {1, 4}),
                                 .scales = contiguous_view(&scale, DType::kFloat32, {1, 1}),
                                 .group = kPerToken};
    return {.x = contiguous_view(x.data(), DType::kFloat32, {1, 4}),
            .prologue = Hadamard{},
            .out = contiguous_view(y.data(), DType::kFloat32, {1, 4}),
            .quantizer = Quantizer{result}};
  }

  void expect_refusal(const RowOp& op, const std::string& text) const {
    const Status status = run(op);
    EXPECT_EQ(status.code(), StatusCode::kInvalidArgument);
    EXPECT_TRUE(status.message().contains(text)) << status.message();
    EXPECT_EQ(y, (std::array<float, 4>{}));
  }

  std::array<float, 4> x{200, 100, 150, 58};
  std::array<float, 4> y{};
  std::array<int8_t, 4> codes{};
  float scale = 0;
};

TEST_F(RowApi, WritesValuesAndCodesTogether) {
  const RowOp op = call();
  ASSERT_EQ(run(op).message(), "");
  EXPECT_EQ(y, (std::array<float, 4>{254, 96, 46, 4}));
  EXPECT_EQ(codes, (std::array<int8_t, 4>{127, 48, 23, 2}));
  EXPECT_EQ(scale, 2);
  ASSERT_EQ(dequantize(op.quantizer.value().result, op.x).message(), "");
  EXPECT_EQ(x, y);
}

TEST_F(RowApi, ShortFormsQuantizeToFp8) {
  const RowOp op = call();
  TensorView fp8 = op.quantizer.value().result.codes;
  fp8.dtype = DType::kFloat8E4M3;
  ASSERT_EQ(quantize_group_fp8(op.x, fp8, op.quantizer.value().result.scales).message(), "");
  EXPECT_EQ(scale, 200.0F / 448);
  ASSERT_EQ(quantize_block_fp8(op.x, fp8, op.quantizer.value().result.scales, true).message(), "");
  EXPECT_EQ(scale, 0.5F);
}

TEST_F(RowApi, ShortFormsRefuseOtherFormats) {
  const RowOp op = call();
  QuantizedTensor result = op.quantizer.value().result;
  EXPECT_EQ(quantize_block_fp8(op.x, result.codes, result.scales).message(),
            "codes has dtype int8, expected float8_e4m3fn");
  result.codes.dtype = DType::kFloat8E4M3;
  EXPECT_EQ(quantize_group_fp8(op.x, result.codes, result.scales, {-1}).message(),
            "group_size is -1, expected 64 or 128");
  result.scales.dtype = DType::kInt32;
  EXPECT_EQ(quantize_group_fp8(op.x, result.codes, result.scales).message(),
            "scales has dtype int32, expected float32");
  EXPECT_EQ(scale, 0);
}

TEST_F(RowApi, RefusesWhatItWouldHaveToIgnore) {
  expect_refusal({.x = call().x}, "neither out nor a quantizer");
  RowOp op = call();
  op.quantizer.value().result.group = {2, 64};
  expect_refusal(op, "group_shape is [2, 64]");
  op.quantizer.value().result.group = {1, 32};
  expect_refusal(op, "group_size is 32, expected 64 or 128");
  op = call();
  op.quantizer.value().static_scales = op.quantizer.value().power_of_two_scales = true;
  expect_refusal(op, "static scales are used as they are");
}

}  // namespace
}  // namespace quantern
