// The math warps' loop over K in the decode kernel.
#pragma once

#include "device/gemm/block_fp8/decode_inputs.cuh"

namespace quantern {

template <int kColumns, class Stages>
class DecodeMainloop {
 public:
  __device__ DecodeMainloop(const BlockFp8DecodeParams& params, const DecodeWork& work,
                            const MathRole& role)
      : stages_(params, role) {
    const DecodeTiling& tiling = params.tiling;
    const unsigned phase = unsigned(params.n_offset + work.origin.channel) % kBlock;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const MathRole::Row row = role.rows[half];
      const int index = (role.first_block + row.stacked_block) * tiling.weight_scale_rows() +
                        (phase + row.channel) / kBlock;
      weight_scales_[half] =
          pinned(shared_address(params.layout.weight_scales + (row.used ? 4 * index : 0)));
    }
    token_scales_ =
        pinned(shared_address(params.layout.token_scales +
                              4 * (role.first_block * tiling.tokens + fragment_column(0, 0))));
    weight_scale_step_ = pinned(4 * tiling.slices() * tiling.weight_scale_rows());
    token_scale_step_ = pinned(4 * tiling.slices() * tiling.tokens);
  }

  /// A small wgmma is mostly latency, so each step starts before the one before it is promoted.
  __device__ void run(Fragment<kColumns>& totals, int steps) {
    Step even;
    Step odd;
    start(even);
#pragma unroll 1
    for (; steps > 2; steps -= 2) {
      start(odd);
      finish<1>(even, totals);
      start(even);
      finish<1>(odd, totals);
    }
    if (steps == 2) {
      start(odd);
      finish<1>(even, totals);
      finish<0>(odd, totals);
    } else {
      finish<0>(even, totals);
    }
  }

 private:
  /// A step in flight, and the stages that it holds.
  struct Step {
    Fragment<kColumns> sums;
    typename Stages::Held held;
  };

  __device__ void start(Step& step) {
    start_block<Fp8Code>(step.sums, stages_.acquire(), true);
    step.held = stages_.leave();
  }

  template <int kLaterSteps>
  __device__ void finish(Step& step, Fragment<kColumns>& totals) {
    const float row_scales[] = {*shared_at<float>(weight_scales_[0]),
                                *shared_at<float>(weight_scales_[1])};
    float2 column_scales[Fragment<kColumns>::kOctets];
    if constexpr (kColumns == 8) {  // A lone token's scales are not aligned in pairs.
      column_scales[0] = {*shared_at<float>(token_scales_), *shared_at<float>(token_scales_ + 4)};
    } else {
#pragma unroll
      for (int octet = 0; octet < Fragment<kColumns>::kOctets; ++octet) {
        column_scales[octet] = *shared_at<float2>(token_scales_ + 32 * octet);
      }
    }
    weight_scales_[0] += weight_scale_step_;
    weight_scales_[1] += weight_scale_step_;
    token_scales_ += token_scale_step_;

    finish_block<kLaterSteps>(step.sums);
    stages_.release(step.held);
    promote(totals, 0, step.sums, row_scales, [&](int octet, int odd) {
      return odd ? column_scales[octet].y : column_scales[octet].x;
    });
  }

  Stages stages_;
  SharedAddress weight_scales_[2];
  SharedAddress token_scales_;
  int weight_scale_step_;
  int token_scale_step_;
};

}  // namespace quantern
