// Runs the examples of docs/building.md on the CPU. Every input is 1, so each product is K.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <iostream>
#include <vector>

#include "quantern/block_fp8.h"
#include "quantern/row_op.h"
#include "quantern/weight_only.h"

namespace quantern {
namespace {

class Manual : public testing::Test {
 protected:
  static constexpr uint16_t kOne = 0x3F80;  // In BF16, as is kK.
  static constexpr uint16_t kK = 0x4300;

  void* my_allocation(int64_t bytes) { return memory_.emplace_back(bytes).data(); }

  template <class T>
  T* filled(int64_t count, T value) {
    T* const values = static_cast<T*>(my_allocation(count * int64_t{sizeof(T)}));
    std::fill_n(values, count, value);
    return values;
  }

  TensorView ones(std::initializer_list<int64_t> shape) {
    return contiguous_view(filled(m * k, kOne), DType::kBFloat16, shape);
  }

  const int64_t m = 2;
  const int64_t n = 8;
  const int64_t k = 128;
  const Device device{};
  CUstream_st* const stream = nullptr;

 private:
  std::deque<std::vector<char>> memory_;
};

TEST_F(Manual, BlockFp8Linear) {
  void* const x = filled(m * k, kOne);
  void* const codes = filled(n * k, uint8_t{0x38});
  void* const scales = filled(1, 1.0F);
  uint16_t* const y = filled(m * n, uint16_t{0});
#include "manual/block_fp8.inc"
  EXPECT_EQ(status.message(), "");
  EXPECT_EQ(std::count(y, y + m * n, kK), m * n);
}

TEST_F(Manual, RowOp) {
  const TensorView x = ones({m, k});
  const TensorView residual = ones({m, k});
  const TensorView weight = ones({k});
  const TensorView codes = contiguous_view(my_allocation(m * k), DType::kFloat8E4M3, {m, k});
  const TensorView scales = contiguous_view(filled(m, 0.0F), DType::kFloat32, {m, 1});
#include "manual/row_op.inc"
  EXPECT_EQ(status.message(), "");
  EXPECT_EQ(static_cast<float*>(scales.data)[m - 1], 1.0F / 448);
}

TEST_F(Manual, WeightOnlyLinear) {
  const TensorView x = ones({m, k});
  const TensorView y = ones({m, n});
  const TensorView qweight_t = contiguous_view(filled(k, 0x33333333), DType::kInt32, {1, k});
  const TensorView qzeros_t = contiguous_view(filled(1, 0x22222222), DType::kInt32, {1, 1});
  const TensorView scales_t = contiguous_view(filled(n, uint16_t{0x3C00}), DType::kFloat16, {n, 1});
#include "manual/weight_only.inc"
  EXPECT_EQ(status.message(), "");
  const auto* const values = static_cast<uint16_t*>(y.data);
  EXPECT_EQ(std::count(values, values + m * n, kK), m * n);
}

}  // namespace
}  // namespace quantern
