// Runs every compiled prefill tile in every kind of cluster, whichever the planner would choose.
#include "gemm/backends.h"
#include "gemm/schedule.h"
#include "gpu_fixture.cuh"

namespace quantern {
namespace {

struct Extents {
  int tokens;
  int channels;
  int features;
  int n_offset;
  int k_offset;
};

class Operands {
 public:
  explicit Operands(Extents extents) : extents_(extents) {
    for (int token = 0; token < extents.tokens; ++token) {
      for (int channel = 0; channel < extents.channels; ++channel) add_reference(token, channel);
    }
  }

  GemmProblem problem() const {
    const auto scales = [](const GpuMatrix<float>& matrix) {
      const Rows rows = rows_of(matrix.view());
      return BlockScales{rows.matrix<const float>(), rows.count, rows.width};
    };
    const Rows out = rows_of(out_.view());
    return {rows_of(a_.view()),
            scales(a_scales_),
            rows_of(weight_.view()),
            scales(weight_scales_),
            {out.matrix<uint16_t>(), {}, out.dtype, out.count, out.width, out.vectorizable()},
            extents_.n_offset,
            extents_.k_offset};
  }

  void check(const PrefillTiling& tiling) const {
    out_.poison();
    const Status status = launch_gemm(problem(), tiling, kGpu, {});
    ASSERT_TRUE(status.ok()) << status.message();
    const std::vector<float> out = out_.download();
    for (size_t i = 0; i < out.size(); ++i) {
      ASSERT_NEAR(out[i], expected_[i], bounds_[i])
          << "output " << i << " of variant " << tiling.variant << ", paired " << tiling.paired
          << ", splits " << tiling.splits;
    }
  }

 private:
  int blocks() const { return ceil_div(extents_.k_offset + extents_.features, kBlock); }

  void add_reference(int token, int channel) {
    double sum = 0;
    double magnitude = 0;
    for (int k = 0; k < extents_.features; ++k) {
      const int block = (extents_.k_offset + k) / kBlock;
      const double term = a_.initial(token, k) * a_scales_.initial(token, block) *
                          weight_.initial(channel, k) *
                          weight_scales_.initial((extents_.n_offset + channel) / kBlock, block);
      sum += term;
      magnitude += std::abs(term);
    }
    expected_.push_back(sum);
    bounds_.push_back(std::abs(sum) / 256 + magnitude / 1024);
  }

  Extents extents_;
  GpuMatrix<__nv_fp8_e4m3> a_{extents_.tokens, extents_.features, 0, 100};
  GpuMatrix<__nv_fp8_e4m3> weight_{extents_.channels, extents_.features, 0, 100};
  GpuMatrix<float> a_scales_{extents_.tokens, blocks(), 0.01F, 0.003F};
  GpuMatrix<float> weight_scales_{ceil_div(extents_.n_offset + extents_.channels, kBlock), blocks(),
                                  0.01F, 0.003F};
  GpuMatrix<__nv_bfloat16> out_{extents_.tokens, extents_.channels, 0, 1};
  std::vector<double> expected_;
  std::vector<double> bounds_;
};

using Variants = GpuTest;

TEST_F(Variants, EveryPrefillTileMatchesFloat64) {
  for (const Extents extents : {Extents{130, 320, 2816, 0, 0}, Extents{270, 296, 2064, 0, 0},
                                Extents{41, 403, 2064, 72, 48}}) {
    const Operands operands(extents);
    for (int variant = 0; variant < int(kPrefillTiles.size()); ++variant) {
      const PrefillTile tile = kPrefillTiles[variant];
      for (const int splits : {1, 2, 3, 8}) {
        if (!PrefillLayout(tile).holds_sums(tile, splits)) continue;
        PrefillTiling tiling{.variant = variant, .splits = splits, .prefetch = {32768}, .band = 2};
        tiling.clusters =
            PrefillSchedule(tiling, extents.tokens, extents.channels, extents.n_offset).tiles();
        operands.check(tiling);
      }
      PrefillTiling pairs{.variant = variant, .paired = true};
      pairs.clusters =
          PrefillSchedule(pairs, extents.tokens, extents.channels, extents.n_offset).tiles();
      operands.check(pairs);
      if (tile.k_groups() > 1) continue;
      // With a single cluster, the ring carries on from tile to tile.
      for (const bool paired : {false, true}) {
        operands.check({.variant = variant, .paired = paired, .clusters = 1, .band = 2});
      }
    }
  }
}

}  // namespace
}  // namespace quantern
