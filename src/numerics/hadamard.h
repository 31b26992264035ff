// Hadamard matrices, as products with a few values. A block of m * 2^k takes H_m ⊗ H_(2^k).
#pragma once

#include <array>
#include <bit>
#include <optional>
#include <utility>

#include "numerics/common.h"

namespace quantern {

struct HadamardSize {
  int outer = 1;  ///< m: 1, 12, 20 or 28.
  int bits = 0;   ///< k.

  [[nodiscard]] constexpr int block() const { return outer << bits; }
};

constexpr std::optional<HadamardSize> hadamard_size(int block) {
  for (const int outer : {1, 12, 20, 28}) {
    const auto inner = static_cast<unsigned>(block / outer);
    if (block % outer == 0 && std::has_single_bit(inner)) {
      return HadamardSize{outer, std::countr_zero(inner)};
    }
  }
  return std::nullopt;
}

/// Paley's second construction, from the squares modulo 5.
constexpr bool paley_entry_is_negative(int row, int column) {
  const int i = row / 2;
  const int j = column / 2;
  if (i == j) return row % 2 == 1 || column % 2 == 1;
  const int gap = (i - j + 5) % 5;
  return (i > 0 && j > 0 && (gap == 2 || gap == 3)) != (row % 2 == 1 && column % 2 == 1);
}

/// Williamson's array of four circulants, whose first rows are given by their positive entries.
constexpr bool williamson_entry_is_negative(int order, int row, int column) {
  using FirstRows = std::array<unsigned, 4>;
  const FirstRows positive = order == 20 ? FirstRows{0b00001, 0b00001, 0b10011, 0b01101}
                                         : FirstRows{0b0000001, 0b1000011, 0b0100101, 0b0011001};
  constexpr std::array<unsigned, 4> kNegatedBlocks{0b0000, 0b0101, 0b1001, 0b0011};
  const int side = order / 4;
  const int i = row / side;
  const int j = column / side;
  const int shift = (column % side - row % side + side) % side;
  return (positive[i ^ j] >> shift & 1U) == (kNegatedBlocks[i] >> j & 1U);
}

/// Row `kRow` of H_12, H_20 or H_28: a bit for each negative entry.
template <int kOrder, int kRow>
inline constexpr uint32_t kNegativeEntries = [] {
  uint32_t entries = 0;
  for (int column = 0; column < kOrder; ++column) {
    const bool negative = kOrder == 12 ? paley_entry_is_negative(kRow, column)
                                       : williamson_entry_is_negative(kOrder, kRow, column);
    entries |= static_cast<uint32_t>(negative) << column;
  }
  return entries;
}();

QUANTERN_HOST_DEVICE void butterfly(float& low, float& high) {
  const float sum = low + high;
  high = low - high;
  low = sum;
}

/// The butterflies between values that lie `distance`, a power of two, apart.
template <int kCount>
QUANTERN_HOST_DEVICE void butterflies(float (&values)[kCount], int distance) {
  QUANTERN_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if ((i & distance) == 0) butterfly(values[i], values[i + distance]);
  }
}

/// A row's product with values whose pairs hold their sum and difference, which halves the terms.
template <uint32_t kNegative, int kOrder>
QUANTERN_HOST_DEVICE float signed_sum(const float (&pairs)[kOrder]) {
  float sum = -0.0F;
  QUANTERN_UNROLL
  for (int i = 0; i < kOrder; i += 2) {
    const float term = pairs[i + ((kNegative >> i ^ kNegative >> (i + 1)) & 1U)];
    sum += (kNegative >> i & 1U) != 0 ? -term : term;
  }
  return sum;
}

/// Multiplies the kOrder values that lie `stride` apart by H_kOrder, in place.
template <int kOrder, class Stride>
QUANTERN_HOST_DEVICE void multiply_by_hadamard(void* first, Stride stride) {
  // Under a run-time stride, walking up to load and down to store saves a register for each value.
  const auto opaque = [](int offset) {
    return std::is_same_v<Stride, int> ? pinned(offset) : offset;
  };
  const auto at = [&](int bytes) -> float& {
    return *reinterpret_cast<float*>(static_cast<char*>(first) + bytes);
  };
  const int step = opaque(4 * stride);
  int offset = 0;
  float values[kOrder];
  QUANTERN_UNROLL
  for (int i = 0; i < kOrder; ++i, offset += step) values[i] = at(offset);
  const auto store = [&](float value) { at(offset = opaque(opaque(offset) - step)) = value; };
  if constexpr (std::has_single_bit(unsigned{kOrder})) {
    QUANTERN_UNROLL
    for (int bit = 0; bit < std::countr_zero(unsigned{kOrder}); ++bit)
      butterflies(values, 1 << bit);
    QUANTERN_UNROLL
    for (int i = kOrder - 1; i >= 0; --i) store(values[i]);
  } else {
    butterflies(values, 1);
    [&]<int... kRows>(std::integer_sequence<int, kRows...>) {
      (store(signed_sum<kNegativeEntries<kOrder, kOrder - 1 - kRows>>(values)), ...);
    }(std::make_integer_sequence<int, kOrder>{});
  }
}

/// Applies H_order to `count` values at a stride that is a power of two, unless `order` is none of
/// kOrders. The caller does the share of one of `workers`.
template <int... kOrders, class Stride>
QUANTERN_HOST_DEVICE void hadamard_pass(float* values, int count, int order, Stride stride,
                                        int worker = 0, int workers = 1) {
  const auto apply = [&]<int kOrder>() {
    QUANTERN_NO_UNROLL
    for (int item = worker; item * kOrder < count; item += workers) {
      const int low = item & (stride - 1);
      multiply_by_hadamard<kOrder>(values + (item - low) * kOrder + low, stride);
    }
  };
  (void)((order == kOrders && (apply.template operator()<kOrders>(), true)) || ...);
}

}  // namespace quantern
