// The loop over K for weights that pass through registers, in the decode and the prefill kernel.
//
// A warp dequantizes a batch of wgmma steps while the tensor cores multiply the batch before it.
#pragma once

#include "device/gemm/mma.cuh"
#include "device/gemm/ring.cuh"
#include "device/gemm/weight_only/dequantize.cuh"

namespace quantern {

/// Adds `blocks` stages of `weights` to `totals`, where the thread's first row is `channel`.
/// `reader` finds a thread's codes and groups in a stage. `tokens` gives the two 128-byte parts of
/// the block in a stage of weights:
///
///   acquire(stage, part), rows(stage, part)
///   leave(stage, part)    once all its wgmma has started
///   release_before(part)  once all wgmma before it has finished
template <int kBatch, int kColumns, class Dequantize, class Reader, class Tokens>
__device__ __forceinline__ void multiply_blocks(Fragment<kColumns>& totals, Dequantize dequantize,
                                                const Reader& reader, Ring& weights, Tokens& tokens,
                                                int blocks, int channel) {
  constexpr int kSteps = 2 * kMmaSteps;
  constexpr bool kScalesSums = Dequantize::kScaled == Scaled::kSums;
  RegisterOperand<kBatch> batches[2];
  Fragment<kColumns> group_sums{};
  Fragment<kColumns>& sums = kScalesSums ? group_sums : totals;
  float2 sum_scales{};
  const auto promote_sums = [&] {
    promote(totals, 0, sums, {sum_scales.x, sum_scales.y}, [](int, int) { return 1.0F; });
  };
  const float2 total_scales = Dequantize::total_scales(reader, channel);
  for (float& value : sums.values) cute::warpgroup_fence_operand(value);

  // Codes are fetched a batch ahead. The last block fetches its own first ones again, which spares
  // the loop a branch.
  uint32_t words[2][Dequantize::kBits];
  GroupBits first_group;
  const auto fetch = [&] {
    reader.load_codes(words[0], weights.codes(), 0);
    first_group = reader.template group<Dequantize>(weights.codes(), 0);
  };
  weights.wait_full();
  fetch();
#pragma unroll 1
  do {
    const Ring stage = weights;
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatch) {
      const int part = first / kMmaSteps;
      const bool starts_part = first % kMmaSteps == 0;
      if (first == kMmaSteps - kBatch) reader.load_codes(words[1], stage.codes(), 1);
      RegisterOperand<kBatch>& batch = batches[first / kBatch % 2];
#pragma unroll
      for (int step = first; step < first + kBatch; ++step) {
        if (Dequantize::starts_group(step)) {
          dequantize.enter(step == 0 ? first_group
                                     : reader.template group<Dequantize>(stage.codes(), step / 2));
        }
        dequantize.step(batch.steps[step - first], words[part], step % kMmaSteps);
      }

      const bool ends_block = first + kBatch == kSteps;
      const bool restarts_sums = kScalesSums && Dequantize::starts_group(first);
      if (starts_part) tokens.acquire(stage, part);
      if (ends_block) {
        weights.advance(blocks > 1);
        weights.wait_full();
      }
      if (restarts_sums) {
        finish_block(sums);
        promote_sums();
        sum_scales = dequantize.scales();
      }
      start_steps<typename Dequantize::Value>(sums, batch, tokens.rows(stage, part),
                                              first % kMmaSteps, restarts_sums);
      if (ends_block) {
        fetch();
        __syncwarp();  // Every lane has read its codes.
        LocalRelease{}(stage.empty_barrier());
      }
      if (!restarts_sums) cute::warpgroup_wait<1>();
      if (starts_part) tokens.release_before(part);
      if ((first + kBatch) % kMmaSteps == 0) tokens.leave(stage, part);
    }
  } while (--blocks > 0);
  weights.advance();
  finish_block(sums);
  tokens.release_before(0);
  if constexpr (kScalesSums) promote_sums();

  Dequantize::scale_totals(totals, total_scales);
}

}  // namespace quantern
