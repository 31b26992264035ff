// With default options, the calls that follow indices are safe between kernels that misuse
// programmatic dependent launch.
#include "quantern/mla.h"
#include "quantern/moe.h"
#include "race_fixture.cuh"

namespace quantern {
namespace {

using Values = GpuMatrix<__nv_bfloat16>;
using Codes = GpuMatrix<__nv_fp8_e4m3>;
using Floats = GpuMatrix<float>;
using Indices = GpuMatrix<int32_t>;

template <class T>
TensorView shaped(const GpuMatrix<T>& matrix, std::initializer_list<int64_t> shape) {
  return contiguous_view(matrix.data(), matrix.view().dtype, shape, kGpu);
}

class IndexedLaunchRace : public RaceTest {
 protected:
  /// Runs every race on a `call` that writes `out` from `operands`.
  template <class Call, class Out, class... Operands>
  void race(Call call, const GpuMatrix<Out>& out, const Operands&... operands) const {
    int64_t bytes = 0;
    constexpr bool kHasWorkspace = requires { call.options; };
    if constexpr (kHasWorkspace) ASSERT_EQ(workspace_size(call, bytes).message(), "");
    const Floats workspace(1, bytes / 4 + 1, 0, 0);
    const Floats scratch(1, std::max({operands.bytes()...}) / 4, 0, 0);
    const GpuMatrix<Out> out_copy(1, out.bytes() / sizeof(Out), 0, 0);
    const auto launch = [&] {
      if constexpr (kHasWorkspace) {
        call.options.launch = {stream_};
        ASSERT_EQ(run(call, Workspace{workspace.data(), bytes}).message(), "");
      } else {
        call.launch = {stream_};
        ASSERT_EQ(run(call).message(), "");
      }
    };
    const auto reset = [&] {
      workspace.poison();
      cudaMemset(out.data(), 0, out.bytes());
    };
    reset();
    launch();
    const std::vector<float> expected = out.download();
    ASSERT_NE(expected, std::vector<float>(expected.size()));

    const auto waits_for = [&](const auto& operand) {
      reset();
      write_late(operand, scratch);
      launch();
      EXPECT_EQ(out.download(), expected);
    };
    (waits_for(operands), ...);

    reset();
    copy(out_copy.data(), out.data(), out.bytes(), kLongDelay);
    launch();
    EXPECT_EQ(out_copy.download(), std::vector<float>(expected.size())) << "an earlier reader";

    reset();
    copy(nullptr, nullptr, 0, kLongDelay);  // Until both of the next launches are queued.
    launch();
    copy(out_copy.data(), out.data(), out.bytes(), 0);
    EXPECT_EQ(out_copy.download(), expected) << "a successor that never waits";
  }
};

TEST_P(IndexedLaunchRace, Experts) {
  constexpr int kExperts = 16;
  constexpr int kWidth = 256;
  const int tokens = GetParam();
  const Values x(tokens, kWidth, 0, 1);
  const Indices ids(tokens, 4, kExperts / 2, 3);
  const Indices map(1, kExperts, kExperts / 2, 3);
  const Floats weights(tokens, 4, 1, 1);
  const Codes gate_up(2 * kExperts * kWidth, kWidth, 0, 1);
  const Codes down(kExperts * kWidth, kWidth, 0, 1);
  const Floats gate_up_scales(kExperts, 8, 0.1F, 0.01F);
  const Floats down_scales(kExperts, 4, 0.1F, 0.01F);
  const Values out(tokens, kWidth, 0, 0);
  const Fp8Experts down_experts{shaped(down, {kExperts, kWidth, kWidth}),
                                shaped(down_scales, {kExperts, 2, 2})};
  race(Moe{.x = x.view(),
           .ids = ids.view(),
           .weights = weights.view(),
           .gate_up = Fp8Experts{shaped(gate_up, {kExperts, 2 * kWidth, kWidth}),
                                 shaped(gate_up_scales, {kExperts, 4, 2})},
           .down = down_experts,
           .expert_map = shaped(map, {kExperts}),
           .out = out.view()},
       out, x, ids, map, weights, gate_up, gate_up_scales, down, down_scales);

  const Codes a(tokens, kWidth, 0, 1);
  const Floats a_scales(tokens, 2, 1, 0.1F);
  const Indices groups(1, tokens, kExperts / 2, 2);
  race(GroupedGemm{.a = a.view(),
                   .a_scales = a_scales.view(),
                   .weight = down_experts,
                   .groups = shaped(groups, {tokens}),
                   .out = out.view()},
       out, a, a_scales, groups, down, down_scales);
}

TEST_P(IndexedLaunchRace, Routing) {
  const int tokens = GetParam();
  const Floats logits(tokens, 64, 0, 1);
  const Floats bias(1, 64, 0, 1);
  const Floats weights(tokens, 4, 0, 0);
  const Indices ids(tokens, 4, 0, 0);
  race(TopK{.logits = logits.view(),
            .bias = shaped(bias, {64}),
            .weights = weights.view(),
            .ids = ids.view()},
       weights, logits, bias);
}

TEST_P(IndexedLaunchRace, Attention) {
  constexpr int kPages = 64;
  constexpr int kPageSize = 64;
  const int sequences = GetParam();
  const Values pages(kPages * kPageSize, kEntryWidth, 0, 1);
  const Codes codes(kPages * kPageSize, kEntryWidth, 0, 1);
  const Floats scale(1, 1, 0.5F, 0);
  const Indices table(sequences, 128, kPages / 2, 3);
  const Indices lengths(1, sequences, 400, 50);
  const MlaCache wide_cache{shaped(pages, {kPages, kPageSize, kEntryWidth})};
  const MlaCache fp8_cache{shaped(codes, {kPages, kPageSize, kEntryWidth}), shaped(scale, {1})};
  for (const int heads : {16, 128}) {
    const Values q_nope(sequences * heads, kLatentWidth, 0, 1);
    const Values q_pe(sequences * heads, kRopeWidth, 0, 1);
    const Values out(sequences * heads, kLatentWidth, 0, 0);
    MlaDecode call{.q_nope = shaped(q_nope, {sequences, heads, kLatentWidth}),
                   .q_pe = shaped(q_pe, {sequences, heads, kRopeWidth}),
                   .cache = wide_cache,
                   .page_table = table.view(),
                   .lengths = shaped(lengths, {sequences}),
                   .softmax_scale = 0.07F,
                   .out = shaped(out, {sequences, heads, kLatentWidth})};
    race(call, out, q_nope, q_pe, pages, table, lengths);
    call.cache = fp8_cache;
    race(call, out, codes, scale, table, lengths);
  }

  const Values latent(1, kLatentWidth, 0, 1);
  const Values rope(1, kRopeWidth, 0, 1);
  const Indices slots(1, 1, 100, 0);
  race(MlaCacheWrite{latent.view(), rope.view(), shaped(slots, {1}), fp8_cache}, codes, latent,
       rope, slots, scale);
}

INSTANTIATE_TEST_SUITE_P(Tokens, IndexedLaunchRace, testing::Values(1, 16, 60, 300));

}  // namespace
}  // namespace quantern
