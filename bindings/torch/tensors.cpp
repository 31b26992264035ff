#include "tensors.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <utility>

namespace quantern::binding {
namespace {

/// Torch's numbers for its dtypes, in the order of DType.
const std::array<int32_t, 8>& torch_dtypes() {
  static const std::array kNumbers{aoti_torch_dtype_float32(), aoti_torch_dtype_bfloat16(),
                                   aoti_torch_dtype_float16(), aoti_torch_dtype_float8_e4m3fn(),
                                   aoti_torch_dtype_uint8(),   aoti_torch_dtype_int8(),
                                   aoti_torch_dtype_int32(),   aoti_torch_dtype_int64()};
  return kNumbers;
}

[[noreturn]] void refuse(const char* name, const std::string& reason) {
  throw std::runtime_error(name + (" " + reason));
}

DType dtype_of(const char* name, const Tensor& tensor) {
  int32_t number = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &number));
  const auto* found = std::ranges::find(torch_dtypes(), number);
  if (found == torch_dtypes().end()) {
    refuse(name,
           std::string("has dtype ") + torch::headeronly::toString(tensor.scalar_type()) +
               ", expected bfloat16, float16, float32, float8_e4m3fn, uint8, int8, int32 or int64");
  }
  return static_cast<DType>(found - torch_dtypes().begin());
}

TensorView view_without_data(const char* name, const Tensor& tensor, bool may_be_scalar = false) {
  TensorView view{.dtype = dtype_of(name, tensor), .rank = static_cast<int>(tensor.dim())};
  if (tensor.is_cuda()) {
    view.device = {tensor.get_device_index()};
  } else if (!tensor.is_cpu()) {
    refuse(name, "is neither a CPU nor a CUDA tensor");
  }
  const int kept = std::min(view.rank, kMaxRank);
  std::copy_n(tensor.sizes().data(), kept, view.shape.begin());
  std::copy_n(tensor.strides().data(), kept, view.strides.begin());
  if (may_be_scalar && view.rank == 0) view.shape[view.rank++] = 1;
  raise_on_failure(check_extents(name, view));
  return view;
}

/// Looked up at run time, so that the binding also loads under a torch without CUDA.
CUstream_st* current_stream(Device device) {
  using GetStream = AOTITorchError(int32_t, void**);
  static auto* const get_stream = reinterpret_cast<GetStream*>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  if (get_stream == nullptr)
    throw std::runtime_error(
        "this torch is not built for CUDA; Quantern takes CPU tensors, and those of NVIDIA GPUs "
        "with compute capability 8.0 or later, but not ROCm's");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_stream(device.cuda_index, &stream));
  return static_cast<CUstream_st*>(stream);
}

}  // namespace

void raise_on_failure(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

TensorView input_view(const char* name, const Tensor& tensor) {
  TensorView view = view_without_data(name, tensor);
  view.data = const_cast<void*>(tensor.const_data_ptr());
  return view;
}

TensorView output_view(const char* name, const Tensor& tensor) {
  TensorView view = view_without_data(name, tensor);
  view.data = tensor.mutable_data_ptr();
  return view;
}

TensorView scale_view(const char* name, const Tensor& tensor) {
  TensorView view = view_without_data(name, tensor, true);
  view.data = const_cast<void*>(tensor.const_data_ptr());
  return view;
}

std::optional<TensorView> input_view(const char* name, const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(input_view(name, *tensor)) : std::nullopt;
}

std::optional<TensorView> output_view(const char* name, const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(output_view(name, *tensor)) : std::nullopt;
}

std::optional<TensorView> scale_view(const char* name, const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(scale_view(name, *tensor)) : std::nullopt;
}

Tensor allocate(TensorView& view) {
  const bool cuda = view.device.is_cuda();
  AtenTensorHandle handle = nullptr;
  const AOTITorchError error =
      aoti_torch_empty_strided(view.rank, view.shape.data(), view.strides.data(),
                               torch_dtypes()[std::to_underlying(view.dtype)],
                               cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
                               view.device.cuda_index, &handle);
  if (error != AOTI_TORCH_SUCCESS) {
    // The stable ABI gives no cause. Callers that retry with less look for torch's own words.
    int64_t bytes = size_in_bytes(view.dtype);
    for (int dim = 0; dim < view.rank; ++dim) bytes *= view.shape[dim];
    throw std::runtime_error(std::string(cuda ? "CUDA" : "CPU") +
                             " out of memory. Quantern asked torch for " + std::to_string(bytes) +
                             " bytes, and got none");
  }
  Tensor tensor(handle);
  view.data = tensor.mutable_data_ptr();
  return tensor;
}

TensorView rows_like(const TensorView& like, int64_t width, DType dtype) {
  TensorView view{.dtype = dtype, .device = like.device, .rank = like.rank, .shape = like.shape};
  view.shape[view.rank - 1] = width;
  make_dense(view);
  return view;
}

DeviceScope::DeviceScope(Device device) {
  if (!device.is_cuda()) return;
  guard_.emplace(device.cuda_index);
  stream_ = current_stream(device);
}

}  // namespace quantern::binding
