#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "quantern/status.h"

namespace quantern {

enum class DType { kFloat32, kBFloat16, kFloat16, kFloat8E4M3, kUInt8, kInt8, kInt32, kInt64 };

constexpr int size_in_bytes(DType dtype) {
  if (dtype == DType::kInt64) return 8;
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 1;
}

struct Device {
  int cuda_index = -1;  ///< Negative for the CPU.

  [[nodiscard]] constexpr bool is_cuda() const { return cuda_index >= 0; }
  friend constexpr bool operator==(Device, Device) = default;
};

inline constexpr int kMaxRank = 8;
/// Limits on a tensor's leading dimensions taken together, and on its last. Indices then fit 32
/// bits, as TMA requires, with room for a tile's overhang.
inline constexpr int64_t kMaxRows = int64_t{1} << 30;
inline constexpr int64_t kMaxWidth = int64_t{1} << 24;

/// Memory that the caller owns. Strides count elements and are not negative.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};
};

/// Checks what every op asks of a tensor's rank and shape, so that a caller can do so before it
/// allocates outputs.
Status check_extents(const char* name, const TensorView& view);

/// Gives `view` the strides of a dense row-major tensor.
void make_dense(TensorView& view);

/// A dense row-major view.
TensorView contiguous_view(void* data, DType dtype, std::initializer_list<int64_t> shape,
                           Device device = {});

}  // namespace quantern
