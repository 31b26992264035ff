#include "runtime/checks.h"

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/device.h"

namespace quantern {
namespace {

using Extents = std::span<const int64_t>;

Extents shape_of(const TensorView& view) { return Extents(view.shape).first(view.rank); }
Extents strides_of(const TensorView& view) { return Extents(view.strides).first(view.rank); }

std::string text(Extents extents) {
  std::string list;
  for (const int64_t extent : extents) list += (list.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + list + "]";
}

std::string text(Device device) {
  return device.is_cuda() ? "cuda:" + std::to_string(device.cuda_index) : "cpu";
}

Status expect_shape(const Argument& argument, Extents expected) {
  if (std::ranges::equal(shape_of(*argument.tensor), expected)) return {};
  return invalid_argument(argument.name, " has shape ", text(shape_of(*argument.tensor)),
                          ", expected ", text(expected));
}

/// True if each stride clears all smaller ones, which proves that no two elements coincide.
bool has_distinct_elements(const TensorView& view) {
  for (int dim = 0; dim < view.rank; ++dim) {
    int64_t reach = 0;
    for (int inner = 0; inner < view.rank; ++inner) {
      if (inner != dim && view.strides[inner] <= view.strides[dim]) {
        reach += (view.shape[inner] - 1) * view.strides[inner];
      }
    }
    if (view.shape[dim] > 1 && view.strides[dim] <= reach) return false;
  }
  return true;
}

/// The bytes that a view's dimensions span, leaving out those whose step is a multiple of `period`.
int64_t span_bytes(const TensorView& view, int64_t period = 0) {
  const int element = size_in_bytes(view.dtype);
  int64_t bytes = element;
  for (int dim = 0; dim < view.rank; ++dim) {
    const int64_t step = view.strides[dim] * element;
    if (period == 0 || step % period != 0) bytes += (view.shape[dim] - 1) * step;
  }
  return bytes;
}

bool may_overlap(const TensorView& first, const TensorView& second) {
  if (is_empty(first) || is_empty(second)) return false;
  const TensorView& low = first.data < second.data ? first : second;
  const TensorView& high = first.data < second.data ? second : first;
  const auto gap = reinterpret_cast<intptr_t>(high.data) - reinterpret_cast<intptr_t>(low.data);
  if (gap >= span_bytes(low)) return false;
  // Column ranges of one buffer interleave, but stay apart modulo the row pitch.
  return std::ranges::none_of(strides_of(low), [&](int64_t stride) {
    const int64_t pitch = stride * size_in_bytes(low.dtype);
    return pitch > 0 && span_bytes(low, pitch) <= gap % pitch &&
           gap % pitch + span_bytes(high, pitch) <= pitch;
  });
}

}  // namespace

bool is_empty(const TensorView& view) { return std::ranges::count(shape_of(view), 0) > 0; }

std::string name_of(DType dtype) {
  constexpr std::array kNames{"float32", "bfloat16", "float16", "float8_e4m3fn",
                              "uint8",   "int8",     "int32",   "int64"};
  return kNames[std::to_underlying(dtype)];
}

Status check_extents(const char* name, const TensorView& view) {
  if (view.rank < 1 || view.rank > kMaxRank) {
    return invalid_argument(name, " has ", view.rank, " dimensions, expected 1 to ", kMaxRank);
  }
  int64_t rows = 1;
  for (int dim = 0; dim < view.rank; ++dim) {
    const int64_t extent = view.shape[dim];
    const bool last = dim == view.rank - 1;
    if (extent < 0 || extent > kMaxRows || (last ? extent > kMaxWidth : rows * extent > kMaxRows)) {
      return invalid_argument(name, " has shape ", text(shape_of(view)),
                              ", expected 0 to 2^30 rows of 0 to 2^24 elements");
    }
    rows *= std::max<int64_t>(extent, 1);
  }
  return {};
}

Status Argument::check(std::initializer_list<DType> dtypes) const {
  if (std::ranges::count(dtypes, tensor->dtype) == 0) {
    std::string expected;
    for (const DType dtype : dtypes) expected += (expected.empty() ? "" : " or ") + name_of(dtype);
    return invalid_argument(name, " has dtype ", name_of(tensor->dtype), ", expected ", expected);
  }
  QUANTERN_TRY(check_extents(name, *tensor));
  QUANTERN_TRY(
      check_layout(std::ranges::min(strides_of(*tensor)) >= 0, "strides must not be negative"));
  const auto address = reinterpret_cast<uintptr_t>(tensor->data);
  if (!is_empty(*tensor) && (address == 0 || address % size_in_bytes(tensor->dtype) != 0)) {
    return invalid_argument(name, " has address ", tensor->data, ", expected a pointer to ",
                            name_of(tensor->dtype));
  }
  return {};
}

Status Argument::check_rank(int rank) const {
  if (tensor->rank == rank) return {};
  return invalid_argument(name, " has shape ", text(shape_of(*tensor)), ", expected ", rank,
                          " dimensions");
}

Status Argument::check_shape(std::initializer_list<int64_t> shape) const {
  return expect_shape(*this, shape);
}

Status Argument::check_rows_like(const TensorView& like, int64_t width) const {
  TensorView expected = like;
  expected.shape[expected.rank - 1] = width;
  return expect_shape(*this, shape_of(expected));
}

Status Argument::check_layout(bool holds, const char* rule) const {
  if (holds || is_empty(*tensor)) return {};
  return invalid_argument(name, " has shape ", text(shape_of(*tensor)), ", strides ",
                          text(strides_of(*tensor)), " and address ", tensor->data, "; ", rule);
}

bool is_same_view(const TensorView& first, const TensorView& second) {
  if (first.data != second.data || first.dtype != second.dtype || first.device != second.device ||
      !std::ranges::equal(shape_of(first), shape_of(second))) {
    return false;
  }
  for (int dim = 0; dim < first.rank; ++dim) {
    if (first.shape[dim] > 1 && first.strides[dim] != second.strides[dim]) return false;
  }
  return true;
}

Status check_apart(const Argument& output, Arguments arguments) {
  for (const Argument& argument : arguments) {
    if (argument.tensor != nullptr && argument.name != output.name &&
        may_overlap(*output.tensor, *argument.tensor)) {
      return invalid_argument(output.name, " overlaps ", argument.name,
                              " in memory; it is written, so it needs memory of its own");
    }
  }
  return {};
}

Status check_placement(Arguments inputs, Arguments outputs) {
  const Argument& lead = inputs.front();
  const Device device = lead.tensor->device;
  for (const auto& arguments : {inputs, outputs}) {
    for (const Argument& argument : arguments) {
      if (argument.tensor != nullptr && argument.tensor->device != device) {
        return invalid_argument(argument.name, " is on ", text(argument.tensor->device),
                                ", expected ", text(device), " like ", lead.name);
      }
    }
  }
  for (const Argument& output : outputs) {
    if (output.tensor == nullptr) continue;
    QUANTERN_TRY(output.check_layout(has_distinct_elements(*output.tensor),
                                     "an output's elements must not overlap each other"));
    QUANTERN_TRY(check_apart(output, inputs));
    QUANTERN_TRY(check_apart(output, outputs));
  }
  if (!device.is_cuda()) return {};
  if constexpr (kBuiltWithCuda) return select_device(device);
  return failure(StatusCode::kUnsupported, lead.name, " is on ", text(device),
                 ", but this Quantern was built without CUDA; reinstall it with nvcc on PATH");
}

Status check_offset(const char* name, int64_t value, int64_t step, int64_t end) {
  if (value >= 0 && value < end && value % step == 0) return {};
  return invalid_argument(name, " is ", value, ", expected ",
                          step > 1 ? "a multiple of " + std::to_string(step) + " from " : "",
                          "0 to ", end - step);
}

}  // namespace quantern
