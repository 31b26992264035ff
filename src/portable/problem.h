// Every GEMM, dense or of experts, as the portable kernel sees it.
#pragma once

#include "moe/problem.h"

namespace quantern {

/// A dense weight is a lone expert. Unless it is packed, its width counts bytes.
struct PortableGemm {
  ExpertWeights weights;
  Rows tokens;  ///< Aligned and evenly spaced: codes, or 16-bit values.
  /// The kernel quantizes its 16-bit tokens by blocks. They must be lone ones.
  bool quantizes = false;
  bool power_of_two = false;
  Rows block_scales;   ///< Of the tokens, if the weights have scales of blocks too.
  TotalScales totals;  ///< Its channels' scales are those of the first part of expert 0.
  GemmOutput out;
  void* partials = nullptr;  ///< [splits, tokens, channels] sums, if K is split.
  Routing routing;           ///< Has no experts for a dense GEMM.
  TileTable table;           ///< Without one, each of the experts' pairs is a tile.
  Divisor by_pairs_per_row{1};

  [[nodiscard]] constexpr bool of_experts() const { return routing.experts > 0; }
  [[nodiscard]] constexpr bool is_sorted() const { return table.count != nullptr; }
  /// Whether each tile has one.
  [[nodiscard]] constexpr bool has_lone_tokens() const {
    return of_experts() ? !is_sorted() : out.tokens == 1;
  }
  /// Experts' tokens and outputs include a shard's padding. Others start past it.
  [[nodiscard]] constexpr int first_token_byte() const {
    return of_experts() ? 0 : weights.k_offset;
  }
  [[nodiscard]] constexpr int first_output() const { return of_experts() ? 0 : weights.n_offset; }
};

PortableGemm as_portable(const BlockFp8Problem& problem);
PortableGemm as_portable(const ScaledProblem& problem);
PortableGemm as_portable(const WeightOnlyProblem& problem);
PortableGemm as_portable(const ExpertGemm& gemm);

}  // namespace quantern
