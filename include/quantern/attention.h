// All that lies between a decoder's q, k, v projection and its output projection, for one token.
#pragma once

#include <optional>

#include "quantern/gemm.h"
#include "quantern/status.h"
#include "quantern/tensor.h"

namespace quantern {

/// Normalizes and rotates each sequence's new query and key heads, appends its key and value to the
/// cache, and attends to the cache. Query head h reads the cache's head h / (H / G).
///
/// A length outside [0, L) gives NaN for its sequence, and leaves its cache alone. Overlap's
/// promise about weights covers the norms, `lengths` and the cached tokens.
struct AttentionStep {
  TensorView q;  ///< BF16 or FP16 [B, H, D], with any strides. D is 64 or 128.
  TensorView k;  ///< Likewise, [B, G, D]. G divides H.
  TensorView v;
  /// [B, D] in any float dtype. A head [a, b] becomes [a, b] · cos + [-b, a] · sin.
  TensorView cos;
  TensorView sin;
  /// [D] in any float dtype: the weight of an RMSNorm of each head, which precedes the rotation.
  std::optional<TensorView> q_norm;
  std::optional<TensorView> k_norm;
  float eps = 1e-6F;
  TensorView keys;  ///< Like q, [B, G, L, D]: dense rows, 16-byte aligned on a GPU.
  TensorView values;
  TensorView lengths;  ///< INT32 or INT64 [B]: the cached tokens, without the new one.
  float softmax_scale = 0;
  TensorView out;  ///< Like q: dense, evenly spaced rows, 16-byte aligned on a GPU.
  GemmOptions options;
};

Status run(const AttentionStep& call);

}  // namespace quantern
