// The checked MLA calls, as both backends see them.
#pragma once

#include "numerics/divisor.h"
#include "quantern/mla.h"
#include "runtime/rows.h"

namespace quantern {

struct PagedCache {
  uint8_t* data = nullptr;
  int64_t page_bytes = 0;  ///< These two are strides.
  int64_t entry_bytes = 0;
  int pages = 0;
  int page_shift = 0;
  const float* scale = nullptr;  ///< Only FP8 has one.

  [[nodiscard]] constexpr bool fp8() const { return scale != nullptr; }
  [[nodiscard]] constexpr int page_size() const { return 1 << page_shift; }
  [[nodiscard]] constexpr bool has(int page) const {
    return static_cast<unsigned>(page) < static_cast<unsigned>(pages);
  }
  /// `token` counts from the start of any page.
  [[nodiscard]] constexpr uint8_t* entry(int page, int token) const {
    return data + page * page_bytes + (token & (page_size() - 1)) * entry_bytes;
  }
};

/// A length outside the table counts as one token, on a page that does not exist.
struct SequenceLength {
  int tokens;
  bool valid;
};

/// [sequences, query tokens, heads, columns]. On a GPU, rows are dense and aligned.
struct Queries {
  const uint16_t* data = nullptr;
  std::array<int64_t, 4> strides{};
};

/// A row is one head of one query token.
struct MlaProblem {
  Matrix<const int32_t> lengths;  ///< One row.
  Matrix<const int32_t> page_table;
  int sequences = 0;
  int capacity = 0;  ///< The tokens that a row of the table describes.
  int rows = 0;      ///< Of a sequence.
  int query_tokens = 0;
  int hidden = 0;  ///< The last tokens that a sequence's first query does not see.
  PagedCache cache;
  Queries q_nope;
  Queries q_pe;
  int heads = 0;
  Divisor by_heads{1};
  float softmax_scale = 0;
  DType dtype = DType::kBFloat16;
  Matrix<uint16_t> out;
  float* lse = nullptr;

  [[nodiscard]] QUANTERN_HOST_DEVICE SequenceLength length(int sequence) const {
    const int tokens = lengths(0, sequence);
    const bool valid = static_cast<unsigned>(tokens) <= static_cast<unsigned>(capacity);
    return {valid ? tokens : 1, valid};
  }

  /// Unchecked against the cache.
  [[nodiscard]] QUANTERN_HOST_DEVICE int page(int sequence, SequenceLength length,
                                              int token) const {
    return length.valid && token < length.tokens ? page_table(sequence, token >> cache.page_shift)
                                                 : -1;
  }

  [[nodiscard]] constexpr const uint16_t* query(const Queries& part, unsigned sequence,
                                                int row) const {
    const unsigned token = by_heads.divide(row);
    return part.data + sequence * part.strides[0] + token * part.strides[1] +
           (row - token * heads) * part.strides[2];
  }

  /// The last tokens that a row of a sequence does not see.
  [[nodiscard]] constexpr int hidden_from(int row) const {
    return std::max(hidden - by_heads.divide(row), 0);
  }
};

struct CacheWriteProblem {
  Rows latent;
  Rows rope;
  IndexMatrix slots;  ///< One row.
  PagedCache cache;

  /// Null for a token that is skipped.
  [[nodiscard]] QUANTERN_HOST_DEVICE uint8_t* entry_of(int token) const {
    const int slot = slots(0, token);
    const int page = slot >> cache.page_shift;
    return cache.has(page) ? cache.entry(page, slot) : nullptr;
  }
};

}  // namespace quantern
