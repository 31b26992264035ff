#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "quantern/tensor.h"
#include "runtime/device.h"

namespace quantern {

inline constexpr Device kGpu{0};

class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    const Status status = select_device(kGpu);
    if (!status.ok()) GTEST_SKIP() << "needs a Hopper GPU: " << status.message();
    if (device_facts(kGpu).portable) GTEST_SKIP() << "needs a Hopper GPU, on its own kernels";
  }
};

/// A matrix on the GPU, with a copy of its first contents on the host.
template <class T>
class GpuMatrix {
 public:
  /// Normal values around `mean`.
  GpuMatrix(int rows, int columns, float mean, float deviation)
      : rows_(rows), columns_(columns), host_(size_t(rows) * columns) {
    static std::mt19937 random(0);
    std::normal_distribution<float> normal;
    for (T& value : host_) value = T(mean + deviation * normal(random));
    EXPECT_EQ(cudaMalloc(&data_, bytes()), cudaSuccess);
    EXPECT_EQ(cudaMemcpy(data_, host_.data(), bytes(), cudaMemcpyHostToDevice), cudaSuccess);
  }
  GpuMatrix(const GpuMatrix&) = delete;
  ~GpuMatrix() { cudaFree(data_); }

  void* data() const { return data_; }
  size_t bytes() const { return host_.size() * sizeof(T); }
  double initial(int row, int column) const {
    return float(host_[size_t(row) * columns_ + column]);
  }
  void poison() const { EXPECT_EQ(cudaMemset(data_, 0xFF, bytes()), cudaSuccess); }

  TensorView view() const {
    constexpr DType kDType = std::is_same_v<T, int32_t>  ? DType::kInt32
                             : std::is_same_v<T, int8_t> ? DType::kInt8
                             : std::is_same_v<T, __half> ? DType::kFloat16
                             : sizeof(T) == 1            ? DType::kFloat8E4M3
                             : sizeof(T) == 2            ? DType::kBFloat16
                                                         : DType::kFloat32;
    return contiguous_view(data_, kDType, {rows_, columns_}, kGpu);
  }

  std::vector<float> download() const {
    std::vector<T> values(host_.size());
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    EXPECT_EQ(cudaMemcpy(values.data(), data_, bytes(), cudaMemcpyDeviceToHost), cudaSuccess);
    return {values.begin(), values.end()};
  }

 private:
  int rows_;
  int columns_;
  std::vector<T> host_;
  T* data_ = nullptr;
};

}  // namespace quantern
