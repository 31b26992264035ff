// Torch tensors as the core's views, and its statuses as exceptions.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "quantern/launch.h"
#include "quantern/status.h"
#include "quantern/tensor.h"

namespace quantern::binding {

using torch::stable::Tensor;

/// Python sees a RuntimeError.
void raise_on_failure(const Status& status);

/// `name` is for error messages. A tensor that is only read stays shared if it is copy-on-write.
TensorView input_view(const char* name, const Tensor& tensor);
TensorView output_view(const char* name, const Tensor& tensor);
/// Also takes a tensor of no dimensions, as checkpoints store a single scale.
TensorView scale_view(const char* name, const Tensor& tensor);

std::optional<TensorView> input_view(const char* name, const std::optional<Tensor>& tensor);
std::optional<TensorView> output_view(const char* name, const std::optional<Tensor>& tensor);
std::optional<TensorView> scale_view(const char* name, const std::optional<Tensor>& tensor);

/// A new tensor with the dtype, device, shape and strides of `view`, whose data it then sets.
Tensor allocate(TensorView& view);

/// A dense view, as yet without data, with the leading dimensions and device of `like`.
TensorView rows_like(const TensorView& like, int64_t width, DType dtype);

/// Makes a CUDA device current for the life of a call, and knows torch's stream on it.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  [[nodiscard]] CUstream_st* stream() const { return stream_; }

 private:
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  CUstream_st* stream_ = nullptr;
};

}  // namespace quantern::binding
