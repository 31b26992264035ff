// A strip of weight-only weights. Their records suit mma.sync as they do wgmma.
#pragma once

#include "device/gemm/weight_only/packed.cuh"
#include "device/portable/strip.cuh"

namespace quantern {

template <class Dequantize>
class PackedStrip {
 public:
  using Source = PackedSource;
  using Sum = float;
  static constexpr bool kBlockScales = false;

  __device__ PackedStrip(const PortableParams<Source>& params, StripPlace place)
      : source_(params.source),
        reader_(source_, 0),
        next_(source_.bytes + params.gemm.weights.start(place.expert, place.part) +
              source_.layout.record(place.channel / kStripChannels, place.first_block) +
              lane_index() * kChunk),
        step_(pinned(params.tiling.k_groups * source_.block_bytes)),
        // A strip past the weight keeps stale bytes, which reach only outputs that are dropped.
        left_(pinned(place.channel < source_.layout.channels
                         ? source_.layout.record_bytes - lane_index() * kChunk
                         : 0)),
        total_scales_(Dequantize::total_scales(reader_, place.channel + lane_index() / 4)) {}

  __device__ void load(SharedAddress record) {
    constexpr int kAtOnce = kWarpSize * kChunk;

    // The codes, and then their groups.
#pragma unroll
    for (int offset = 0; offset <= Dequantize::kBits / 2 * kAtOnce; offset += kAtOnce) {
      if (offset < left_)
        copy_bytes(record + lane_index() * kChunk + offset, next_ + offset, kChunk);
    }
    next_ += step_;
  }

  template <int kColumns>
  __device__ void multiply(Fragment<kColumns>& totals, const StripStage& stage) const {
    Dequantize dequantize;
    uint32_t words[2][Dequantize::kBits];
    for (int part = 0; part < 2; ++part) reader_.load_codes(words[part], stage.record, part);
#pragma unroll
    for (int first = 0; first < 4; first += kQuarters) {
      if (Dequantize::kScaled != Scaled::kTotals && Dequantize::starts_group(2 * first))
        dequantize.enter(reader_.group<Dequantize>(stage.record, first));
      uint32_t rows[kQuarters][2][4];
#pragma unroll
      for (int step = 2 * first; step < 2 * (first + kQuarters); ++step)
        dequantize.step(rows[step / 2 - first][step % 2], words[step / 4], step % 4);
#pragma unroll
      for (int octet = 0; octet < totals.kOctets; ++octet) {
        Fragment<8> group{};
        float* const sums = kScalesSums ? group.values : &totals.at(octet, 0, 0);
#pragma unroll
        for (int i = 0; i < kQuarters; ++i)
          multiply_steps<typename Dequantize::Value>(sums, rows[i], stage, octet, first + i);
        if constexpr (kScalesSums) {
          const float2 scales = dequantize.scales();
          promote(totals, 8 * octet, group, {scales.x, scales.y}, [](int, int) { return 1.0F; });
        }
      }
    }
  }

  template <int kColumns>
  __device__ void finish(Fragment<kColumns>& totals) const {
    Dequantize::scale_totals(totals, total_scales_);
  }

 private:
  static constexpr bool kScalesSums = Dequantize::kScaled == Scaled::kSums;
  /// Those of a block that are dequantized at once: a whole group, if its sums are scaled.
  static constexpr int kQuarters = kScalesSums && !Dequantize::starts_group(2) ? 4 : 1;

  const PackedSource& source_;
  PackedSource::Reader reader_;
  const uint8_t* next_;
  int64_t step_;
  int left_;
  float2 total_scales_;
};

}  // namespace quantern
