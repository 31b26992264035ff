// Quantizes a weight to block FP8 and multiplies by it, without torch. It uses a GPU if it can.
#include <quantern/block_fp8.h>
#include <quantern/quantize.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <print>
#include <span>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

using quantern::DType;

quantern::Device best_device() {
#ifdef WITH_CUDA
  if (int count = 0; cudaGetDeviceCount(&count) == cudaSuccess && count > 0) return {0};
#endif
  return {};
}

/// A matrix in memory that both the host and `device` can use.
template <class T>
class Matrix {
 public:
  Matrix(DType dtype, int64_t rows, int64_t columns, quantern::Device device) {
    const auto count = static_cast<size_t>(rows * columns);
#ifdef WITH_CUDA
    if (void* data = nullptr; device.is_cuda()) {
      if (cudaMallocManaged(&data, count * sizeof(T)) != cudaSuccess) throw std::bad_alloc();
      memory_ = {static_cast<T*>(data), cudaFree};
    }
#endif
    if (!memory_) memory_ = std::make_shared<T[]>(count);
    values = {memory_.get(), count};
    view = quantern::contiguous_view(values.data(), dtype, {rows, columns}, device);
  }

  std::span<T> values;
  quantern::TensorView view;

 private:
  std::shared_ptr<T[]> memory_;
};

void check(const quantern::Status& status) {
  if (status.ok()) return;
  std::println(stderr, "{}", status.message());
  std::exit(EXIT_FAILURE);
}

uint16_t to_bfloat16(float exact) { return std::bit_cast<uint32_t>(exact) >> 16; }
float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): ending the program is the right answer.
  constexpr int kTokens = 3;
  constexpr int kChannels = 256;
  constexpr int kWidth = 512;
  const quantern::Device device = best_device();
  const Matrix<uint16_t> x(DType::kBFloat16, kTokens, kWidth, device);
  const Matrix<float> weight(DType::kFloat32, kChannels, kWidth, device);
  const Matrix<uint8_t> codes(DType::kFloat8E4M3, kChannels, kWidth, device);
  const Matrix<float> scales(DType::kFloat32, kChannels / 128, kWidth / 128, device);
  const Matrix<uint16_t> y(DType::kBFloat16, kTokens, kChannels, device);
  std::ranges::fill(x.values, to_bfloat16(0.5F));
  std::ranges::fill(weight.values, 0.25F);

  check(quantern::quantize_block_fp8(weight.view, codes.view, scales.view));
  const quantern::BlockFp8Linear call{
      .x = x.view, .weight = {codes.view, scales.view}, .out = y.view};
  int64_t bytes = 0;
  check(workspace_size(call, bytes));
  const Matrix<uint8_t> workspace(DType::kUInt8, 1, std::max<int64_t>(bytes, 1), device);
  check(run(call, quantern::Workspace{workspace.values.data(), bytes}));
#ifdef WITH_CUDA
  if (device.is_cuda() && cudaDeviceSynchronize() != cudaSuccess) return EXIT_FAILURE;
#endif

  constexpr float kExpected = kWidth * 0.5F * 0.25F;
  std::println("On the {}, y starts with {}, and should be {}", device.is_cuda() ? "GPU" : "CPU",
               from_bfloat16(y.values.front()), kExpected);
  const bool right = std::ranges::count(y.values, to_bfloat16(kExpected)) == std::ssize(y.values);
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
