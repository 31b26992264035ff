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

/// Operands of `Code`, with scales by block or else, unless they are 16-bit, by token and channel.
template <class Code, bool kByBlock = false>
class Operands {
 public:
  explicit Operands(Extents extents) : extents_(extents) {
    for (int token = 0; token < extents.tokens; ++token) {
      for (int channel = 0; channel < extents.channels; ++channel) add_reference(token, channel);
    }
  }

  void check(const PrefillTiling& tiling) const {
    out_.poison();
    const Rows rows = rows_of(out_.view());
    const GemmOutput output{rows.matrix<uint16_t>(), {}, rows.dtype, rows.count, rows.width,
                            rows.vectorizable()};
    const DirectProblem<decltype(scales())> problem{rows_of(a_.view()), rows_of(weight_.view()),
                                                    scales(),           output,
                                                    extents_.n_offset,  extents_.k_offset};
    const Status status = launch_gemm(problem, tiling, kGpu, {});
    ASSERT_TRUE(status.ok()) << status.message();
    const std::vector<float> out = out_.download();
    for (size_t i = 0; i < out.size(); ++i) {
      ASSERT_NEAR(out[i], expected_[i], bounds_[i])
          << "output " << i << " of variant " << tiling.variant << ", paired " << tiling.paired
          << ", splits " << tiling.splits;
    }
  }

 private:
  static constexpr bool kScaled = sizeof(Code) == 1;
  static constexpr float kDeviation = std::is_same_v<Code, int8_t> ? 20 : 100;

  auto scales() const {
    const auto of = [](const GpuMatrix<float>& matrix) {
      const Rows rows = rows_of(matrix.view());
      if constexpr (kByBlock) {
        return BlockScales{rows.matrix<const float>(), rows.count, rows.width};
      } else {
        return Factors<float>{kScaled ? static_cast<const float*>(rows.data) : nullptr, 1};
      }
    };
    if constexpr (kByBlock) {
      return BlockFp8Scales{.weights = of(weight_scales_), .tokens = of(a_scales_)};
    } else {
      return TotalScales{.tokens = of(a_scales_), .channels = of(weight_scales_)};
    }
  }

  int block_of(int k) const { return kByBlock ? (extents_.k_offset + k) / kBlock : 0; }
  int scale_row_of(int channel) const {
    return kByBlock ? (extents_.n_offset + channel) / kBlock : channel;
  }
  int blocks() const { return block_of(extents_.features - 1) + 1; }

  void add_reference(int token, int channel) {
    double sum = 0;
    double magnitude = 0;
    for (int k = 0; k < extents_.features; ++k) {
      double term = a_.initial(token, k) * weight_.initial(channel, k);
      if (kScaled)
        term *= a_scales_.initial(token, block_of(k)) *
                weight_scales_.initial(scale_row_of(channel), block_of(k));
      sum += term;
      magnitude += std::abs(term);
    }
    expected_.push_back(sum);
    bounds_.push_back(std::abs(sum) / 256 + magnitude / 1024);
  }

  Extents extents_;
  GpuMatrix<Code> a_{extents_.tokens, extents_.features, 0, kDeviation};
  GpuMatrix<Code> weight_{extents_.channels, extents_.features, 0, kDeviation};
  GpuMatrix<float> a_scales_{extents_.tokens, blocks(), 0.01F, 0.003F};
  GpuMatrix<float> weight_scales_{scale_row_of(extents_.channels - 1) + 1, blocks(), 0.01F, 0.003F};
  GpuMatrix<__nv_bfloat16> out_{extents_.tokens, extents_.channels, 0, 1};
  std::vector<double> expected_;
  std::vector<double> bounds_;
};

template <class Code, bool kByBlock = false>
void check_every_tile() {
  for (const Extents extents : {Extents{130, 320, 2816, 0, 0}, Extents{270, 296, 2064, 0, 0},
                                Extents{41, 403, 2064, kByBlock ? 72 : 0, kByBlock ? 48 : 0}}) {
    const Operands<Code, kByBlock> operands(extents);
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

using EveryPrefillTile = GpuTest;

TEST_F(EveryPrefillTile, BlockFp8) { check_every_tile<__nv_fp8_e4m3, true>(); }
TEST_F(EveryPrefillTile, Fp8) { check_every_tile<__nv_fp8_e4m3>(); }
TEST_F(EveryPrefillTile, Int8) { check_every_tile<int8_t>(); }
TEST_F(EveryPrefillTile, BFloat16) { check_every_tile<__nv_bfloat16>(); }
TEST_F(EveryPrefillTile, Float16) { check_every_tile<__half>(); }

}  // namespace
}  // namespace quantern
