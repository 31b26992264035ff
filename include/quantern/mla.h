// Multi-head latent attention for decoding, over a paged cache.
#pragma once

#include <cstdint>
#include <optional>

#include "quantern/gemm.h"
#include "quantern/status.h"
#include "quantern/tensor.h"

namespace quantern {

/// A token's entry, which all heads share, has the latent and then the rotated key.
inline constexpr int kLatentWidth = 512;
inline constexpr int kRopeWidth = 64;
inline constexpr int kEntryWidth = kLatentWidth + kRopeWidth;

inline constexpr int kMaxHeads = 128;
inline constexpr int kMaxQueryTokens = 8;
inline constexpr int kMaxPageSize = 128;

struct MlaCache {
  /// [pages, page size, 576] in FP8 or the dtype of the queries: dense entries, 16-byte aligned on
  /// a GPU. The page size is a power of two.
  TensorView pages;
  std::optional<TensorView> scale;  ///< FP32 [1], of an FP8 cache.
};

/// out = softmax(softmax_scale · (q_nope · latent + q_pe · rope)) · latent.
///
/// A query that sees no token gives zeros and an LSE of -inf. A length or a page id outside the
/// table or the cache gives NaN for its sequence. Overlap's promise about weights covers
/// `page_table`, `lengths`, and the cached tokens before each sequence's S new ones.
struct MlaDecode {
  TensorView q_nope;  ///< BF16 or FP16 [B, H, 512] or [B, S, H, 512], with any strides.
  TensorView q_pe;    ///< Likewise, [..., 64].
  MlaCache cache;
  TensorView page_table;  ///< INT32 [B, pages of a sequence].
  TensorView lengths;     ///< INT32 [B], which count the S new tokens too.
  float softmax_scale = 0;
  bool causal = true;  ///< Query i does not see the last S - 1 - i tokens.
  TensorView out;      ///< Like q_nope: dense, evenly spaced rows, 16-byte aligned on a GPU.
  /// Dense FP32 [B, H] or [B, S, H]: the natural logarithm of the softmax's divisor.
  std::optional<TensorView> lse;
  GemmOptions options;
};

/// Writes each token's entry to its slot: page · page size + row. A slot outside the cache, such as
/// -1, is skipped, and the others must differ. An FP8 cache gets value / scale, saturated.
struct MlaCacheWrite {
  TensorView latent;  ///< BF16 or FP16 [M, 512], with any strides.
  TensorView rope;    ///< Likewise, [M, 64].
  TensorView slots;   ///< INT32 or INT64 [M].
  MlaCache cache;
  Launch launch;
};

/// Checks the arguments and gives the size of the workspace that `run` needs.
Status workspace_size(const MlaDecode& call, int64_t& bytes);
Status run(const MlaDecode& call, const WorkspaceAllocator& allocate);

Status run(const MlaCacheWrite& call);

}  // namespace quantern
