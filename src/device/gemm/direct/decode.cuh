// What the decode kernel's operands share where wgmma reads weights from shared memory.
#pragma once

#include "device/gemm/decode.cuh"

namespace quantern {

template <class Scales>
struct DirectDecodeParams : DecodeParams {
  WeightPrefetch prefetch;
  CacheHint weight_hint;
  OperandBoxes weight_boxes;
  OperandBoxes token_boxes;
  int n_offset;
  Scales scales;
  Rows x;  ///< Of a kernel that quantizes.
  int k_blocks;
  OperandMaps weight_maps;
  OperandMaps token_maps;
};

/// All of the kernel's Operands but `compute`.
template <class Scales, int kMmaColumns, bool kQuantizes>
struct DirectOperands {
  using Params = DirectDecodeParams<Scales>;
  static constexpr OperandFormat kFormat{};  ///< The direct kinds have the same limits.
  static constexpr int kColumns = kMmaColumns;
  static constexpr bool kStreamsTokens = !kQuantizes;

  __device__ static void prefetch_maps(const Params& params) {
    cute::prefetch_tma_descriptor(&params.weight_maps.full);
  }

  __device__ static WeightPrefetch::Loads prefetch(const Params& params, const DecodeWork& work) {
    return params.prefetch.start(work.origin.channel, work.first_block);
  }

  __device__ static BoxLoader weight_loader(const Params& params, const DecodeWork& work) {
    return {params.weight_boxes, params.weight_maps, work.origin.channel, params.weight_hint};
  }

  __device__ static BoxLoader token_loader(const Params& params, const DecodeWork& work) {
    const BoxLoader loader(params.token_boxes, params.token_maps, work.origin.token,
                           CacheHint::EVICT_NORMAL);
    loader.prefetch_map();
    return loader;
  }
};

/// A math warp's walk through the weight ring, and through streamed or resident tokens. Counting
/// serial blocks costs up to 0.3 µs, so other kernels are compiled without that.
template <bool kQuantizes, bool kSerial>
class DecodeStages {
 public:
  /// The stages that a turn reads until its wgmma has finished.
  struct Held {
    bool is_last;  ///< Of the turns that read them.
    uint64_t* weights_empty;
    uint64_t* tokens_empty;
  };

  __device__ DecodeStages(const DecodeParams& params, const MathRole& role)
      : weights_(weight_ring(params, role.k_group)),
        tokens_(params.layout.tokens),
        weight_start_(role.first_row * kBlock),
        token_row_(role.first_block * params.tiling.tokens),
        resident_tokens_(SharedOperand::planar(tokens_.codes() + token_row_ * kChunk,
                                               params.layout.plane_bytes)),
        resident_step_bytes_(params.layout.tokens.code_bytes),
        tiling_(params.tiling) {}

  /// How often the warp acquires operands.
  template <class Params>
  __device__ static int turns(const Params& params, const DecodeWork& work) {
    return kSerial ? params.k_blocks : work.steps;
  }

  __device__ SharedOperands acquire() const {
    const int block = kSerial ? serial_block_ : 0;
    if (block == 0) {
      weights_.wait_full();
      if constexpr (!kQuantizes) tokens_.wait_full();
    }
    const int weight_start = weight_start_ + block * tiling_.channels * kBlock;
    const int token_row = token_row_ + block * tiling_.tokens;
    return {SharedOperand::swizzled(weights_.codes() + weight_start),
            kQuantizes ? resident_tokens_
                       : SharedOperand::swizzled(tokens_.codes() + token_row * kBlock)};
  }

  __device__ Held leave() {
    const bool is_last = !kSerial || ++serial_block_ == tiling_.serial_blocks;
    const Held held{is_last, weights_.empty_barrier(), tokens_.empty_barrier()};
    if (is_last) serial_block_ = 0;
    weights_.advance(is_last);
    tokens_.advance(is_last);
    resident_tokens_ = resident_tokens_.advanced(resident_step_bytes_);
    return held;
  }

  __device__ static void release(Held held) {
    if (lane_index() != 0 || (kSerial && !held.is_last)) return;
    Barrier::arrive(held.weights_empty);
    if constexpr (!kQuantizes) Barrier::arrive(held.tokens_empty);
  }

 private:
  Ring weights_;
  Ring tokens_;
  int weight_start_;
  int token_row_;
  SharedOperand resident_tokens_;
  int resident_step_bytes_;
  const DecodeTiling& tiling_;
  int serial_block_ = 0;
};

/// `Operands<columns, quantizes, serial>` is the kernel for each tiling.
template <template <int, bool, bool> class Operands, class Scales>
Status launch_direct_decode(const DirectProblem<Scales>& problem, const DecodeTiling& tiling,
                            Device device, const Launch& launch) {
  const CacheHint hint = weight_cache_hint(problem.out.tokens, tiling.tokens);
  const Rows weights = as_bytes(problem.weights);
  const Rows tokens = as_bytes(problem.tokens);
  DirectDecodeParams<Scales> params{
      {tiling, problem.blocks(), problem.out, launch.overlap},
      {weights, tiling.channels, tiling.prefetch, hint},
      hint,
      operand_boxes(weights, tiling.channels, 0, tiling.stage_blocks(), problem.k_offset),
      operand_boxes(tokens, tiling.tokens, 0, tiling.blocks_per_step(), problem.k_offset),
      problem.n_offset,
      problem.scales,
      problem.tokens,
      problem.blocks()};
  QUANTERN_TRY(encode_operand_maps(weights, params.weight_boxes, params.weight_maps));
  if (!tiling.quantizes)
    QUANTERN_TRY(encode_operand_maps(tokens, params.token_boxes, params.token_maps));
  return with_columns<OperandFormat{}.max_decode_columns()>(tiling, [&]<int kColumns>() {
    const auto launch_as = [&]<bool kQuantizes>(std::bool_constant<kQuantizes>) {
      return (tiling.serial_blocks > 1
                  ? launch_decode<Operands<kColumns, kQuantizes, true>>
                  : launch_decode<Operands<kColumns, kQuantizes, false>>)(params, device,
                                                                          launch.stream);
    };
    return tiling.quantizes ? launch_as(std::true_type{}) : launch_as(std::false_type{});
  });
}

}  // namespace quantern
