// With default options, a row op is safe between kernels that misuse programmatic dependent launch.
#include "quantern/row_op.h"
#include "race_fixture.cuh"

namespace quantern {
namespace {

constexpr int kWidth = 4096;

class RowLaunchRace : public RaceTest {
 protected:
  using Values = GpuMatrix<__nv_bfloat16>;
  using Codes = GpuMatrix<__nv_fp8_e4m3>;

  struct Tensors {
    int tokens;
    Values x{tokens, kWidth, 0, 1};
    Values gates{tokens, 2 * kWidth, 0, 1};
    Values residual{tokens, kWidth, 0, 1};
    Values first_residual{tokens, kWidth, 0, 1};
    Values weight{1, kWidth, 1, 0.2F};
    Values y{tokens, kWidth, 0, 1};
    GpuMatrix<float> given{1, 1, 0.5F, 0};
    GpuMatrix<int32_t> counts{1, 1, float(tokens), 0};
    Codes codes{tokens, kWidth, 0, 1};
    Codes codes_copy{tokens, kWidth, 0, 1};
    GpuMatrix<float> group_scales{tokens, kWidth / 128, 0, 1};
    GpuMatrix<float> token_scales{tokens, 1, 0, 1};
    GpuMatrix<float> tensor_scale{1, 1, 0, 1};
    GpuMatrix<float> scratch{tokens, kWidth, 0, 1};
  };

  /// Runs `race(tensors, reset, launch, expected)` for calls that reach each kind of kernel.
  template <class Race>
  void for_each_op(Race race) const {
    const Tensors t{GetParam()};
    const auto vector = [](const auto& matrix) {
      return contiguous_view(matrix.data(), matrix.view().dtype, {matrix.view().shape[1]}, kGpu);
    };
    const auto one_expert = [](const auto& matrix) {
      const TensorView view = matrix.view();
      return contiguous_view(view.data, view.dtype, {1, view.shape[0], view.shape[1]}, kGpu);
    };
    const TensorView codes = t.codes.view();
    const Quantizer groups{{codes, t.group_scales.view(), {}, {1, 128}}};
    const Quantizer capped{.result = {codes, t.token_scales.view(), {}, kPerToken},
                           .scale_ub = vector(t.given)};
    const Quantizer given{.result = {codes, t.given.view()}, .static_scales = true};
    const Quantizer masked{{one_expert(t.codes), one_expert(t.group_scales), {}, {1, 128}}};
    const RmsNorm norm{.weight = vector(t.weight), .residual = t.residual.view()};
    const RowOp calls[] = {
        {t.x.view(), norm, {}, groups},
        {t.x.view(), norm, t.y.view(), capped},
        {t.x.view(), Hadamard{}, {}, given},
        {t.x.view(), {}, {}, Quantizer{{codes, t.tensor_scale.view(), {}, kPerTensor}}},
        {t.gates.view(), GatedActivation{}, {}, capped},
        {one_expert(t.gates), GatedActivation{.counts = vector(t.counts)}, {}, masked}};
    const auto reset = [&] {
      cudaMemcpy(t.residual.data(), t.first_residual.data(), t.residual.bytes(),
                 cudaMemcpyDeviceToDevice);
      t.codes.poison();
    };
    for (RowOp call : calls) {
      call.launch = {stream_};
      const auto launch = [&] { ASSERT_EQ(run(call).message(), ""); };
      reset();
      launch();
      race(t, reset, launch, t.codes.download());
    }
  }
};

TEST_P(RowLaunchRace, WaitsForEveryOperand) {
  for_each_op([&](const Tensors& t, auto reset, auto launch, const std::vector<float>& expected) {
    const auto check = [&](const auto& operand) {
      reset();
      write_late(operand, t.scratch);
      launch();
      EXPECT_EQ(t.codes.download(), expected);
    };
    check(t.x);
    check(t.gates);
    check(t.residual);
    check(t.weight);
    check(t.given);
    check(t.counts);
  });
}

TEST_P(RowLaunchRace, LeavesItsOutputToAnEarlierReader) {
  for_each_op([&](const Tensors& t, auto reset, auto launch, const std::vector<float>& expected) {
    reset();
    cudaMemset(t.codes.data(), 0, t.codes.bytes());
    copy(t.codes_copy.data(), t.codes.data(), t.codes.bytes(), kLongDelay);
    launch();
    EXPECT_EQ(t.codes_copy.download(), std::vector<float>(expected.size()));
    EXPECT_EQ(t.codes.download(), expected);
  });
}

TEST_P(RowLaunchRace, HoldsBackASuccessorThatNeverWaits) {
  for_each_op([&](const Tensors& t, auto reset, auto launch, const std::vector<float>& expected) {
    reset();
    // Keeps the stream busy until both of the next launches are queued.
    copy(nullptr, nullptr, 0, kLongDelay);
    launch();
    copy(t.codes_copy.data(), t.codes.data(), t.codes.bytes(), 0);
    EXPECT_EQ(t.codes_copy.download(), expected);
  });
}

INSTANTIATE_TEST_SUITE_P(Tokens, RowLaunchRace, testing::Values(1, 16, 300));

}  // namespace
}  // namespace quantern
