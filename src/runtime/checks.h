// Argument checks. Each failure names the argument, its value and the rule.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <sstream>
#include <string>

#include "quantern/status.h"
#include "quantern/tensor.h"

#define QUANTERN_TRY(expression)                                               \
  do {                                                                         \
    if (::quantern::Status status = (expression); !status.ok()) return status; \
  } while (false)

namespace quantern {

template <class... Parts>
Status failure(StatusCode code, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  return {code, message.str()};
}

template <class... Parts>
Status invalid_argument(const Parts&... parts) {
  return failure(StatusCode::kInvalidArgument, parts...);
}

inline constexpr std::initializer_list<DType> kFloats{DType::kBFloat16, DType::kFloat16,
                                                      DType::kFloat32};

bool is_empty(const TensorView& view);

/// As torch spells it.
std::string name_of(DType dtype);

/// A tensor with the name that users know it by. An absent optional one has no tensor.
struct Argument {
  const char* name = "";
  const TensorView* tensor = nullptr;

  /// What holds for every tensor: dtype, rank, size limits, strides and pointer.
  Status check(std::initializer_list<DType> dtypes) const;
  Status check_rank(int rank) const;
  Status check_shape(std::initializer_list<int64_t> shape) const;
  /// The shape must be that of `like`, with `width` as its last dimension.
  Status check_rows_like(const TensorView& like, int64_t width) const;
  /// Refuses the strides, which break `rule`, unless `holds`.
  Status check_layout(bool holds, const char* rule) const;
};

using Arguments = std::span<const Argument>;

inline Argument optional_argument(const char* name, const std::optional<TensorView>& tensor) {
  return {name, tensor ? &*tensor : nullptr};
}

/// Whether both have the same elements at the same addresses.
bool is_same_view(const TensorView& first, const TensorView& second);

/// All tensors share one device that this build supports, and no output overlaps another tensor.
Status check_placement(Arguments inputs, Arguments outputs);

/// No argument may share memory with `output`.
Status check_apart(const Argument& output, Arguments arguments);

/// `value` must be a multiple of `step` in [0, end).
Status check_offset(const char* name, int64_t value, int64_t step, int64_t end);

}  // namespace quantern
