// Mixtures of experts: routing, grouped GEMMs, and the whole expert layer.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "quantern/gemm.h"
#include "quantern/status.h"
#include "quantern/tensor.h"
#include "quantern/weight_only.h"

namespace quantern {

inline constexpr int kMaxExperts = 1024;
/// For top_k, for the groups of a TopK, and for shared experts.
inline constexpr int kMaxChoices = 32;

enum class Scoring { kSoftmax, kSigmoid };

/// Chooses each token's experts, best first. Of equal ones, the lower index wins.
struct TopK {
  TensorView logits;  ///< BF16, FP16 or FP32 [..., E], with any strides.
  Scoring scoring = Scoring::kSoftmax;
  /// [E], added to the scores for choosing, but not to the weights.
  std::optional<TensorView> bias;
  /// Only the best `top_groups` of this many runs of experts may be chosen. A group counts by its
  /// best score, or with a bias by the sum of its best two.
  int64_t groups = 1;
  int64_t top_groups = 1;
  bool renormalize = false;  ///< Divides the weights by their sum.
  float scale = 1;           ///< And then multiplies them.
  TensorView weights;        ///< FP32 [..., top_k].
  TensorView ids;            ///< INT32 [..., top_k].
  Launch launch;
};

Status run(const TopK& call);

/// Each expert's [N, K] weight. N is a multiple of 8 and K of 16.
struct Fp8Experts {
  TensorView codes;  ///< FP8 [E, N, K]: dense rows, 16-byte aligned on a GPU.
  /// FP32 [E, ceil(N / 128), ceil(K / 128)]. In a Moe, the gate and up halves have blocks of their
  /// own, or else each channel has a scale: [E, N, 1].
  TensorView scales;
};

/// 4-bit weights without act-order, each as `pack` writes it.
struct PackedExperts {
  WeightFormat format;  ///< Of one weight: the gate's, the up one's or the down one's.
  TensorView bytes;     ///< UINT8 [E, 2 for gate and up or 1 for down, the packed shape], dense.
};

using Experts = std::variant<Fp8Experts, PackedExperts>;

/// out[row] = dequantize(a[row]) · dequantize(weight[the row's expert])ᵀ. Rows without an expert
/// are not written.
struct GroupedGemm {
  enum class Form {
    kContiguous,  ///< a is [M, K], and `groups` [M] has each row's expert, or -1.
    kMasked,      ///< a is [E, M, K], and `groups` [E] counts each expert's rows.
  };

  Form form = Form::kContiguous;
  TensorView a;         ///< FP8, with any strides.
  TensorView a_scales;  ///< FP32 [..., ceil(K / 128)], with any strides.
  Fp8Experts weight;
  TensorView groups;  ///< INT32 or INT64.
  /// The rows that an expert of the masked form usually has, if known. It changes no result.
  int64_t expected_rows = 0;
  TensorView out;  ///< BF16 or FP16 [..., N]: dense, evenly spaced rows, 16-byte aligned on a GPU.
  GemmOptions options;
};

/// out[token] = Σ weights[token, i] · down(silu(gate(x)) · up(x)) of expert ids[token, i], in
/// order. FP8 experts quantize their input: in groups of 128 for block scales, and per token
/// otherwise.
struct Moe {
  TensorView x;  ///< BF16 or FP16 [..., H], with any strides.
  /// INT32 or INT64 [..., top_k]. An id that names no routed expert is skipped.
  TensorView ids;
  TensorView weights;  ///< FP32, BF16 or FP16 [..., top_k].
  Experts gate_up;     ///< [2 I, H] each, the gate first. H and I are multiples of 16.
  Experts down;        ///< [H, I] each, in the same format.
  /// Dense INT32: for each id, its index among these experts, or -1 if it lives elsewhere.
  std::optional<TensorView> expert_map;
  /// The last so many experts are not routed to, but take every token with a weight of 1.
  int64_t shared_experts = 0;
  /// Where a shard of I starts within its first scale block. A multiple of 16.
  int64_t intermediate_offset = 0;
  bool power_of_two_scales = false;
  TensorView out;  ///< Like x: dense, evenly spaced rows, 16-byte aligned on a GPU.
  GemmOptions options;
};

/// Checks the arguments and gives the size of the workspace that `run` needs.
Status workspace_size(const GroupedGemm& call, int64_t& bytes);
Status workspace_size(const Moe& call, int64_t& bytes);

Status run(const GroupedGemm& call, const WorkspaceAllocator& allocate);
Status run(const Moe& call, const WorkspaceAllocator& allocate);

}  // namespace quantern
