// Row plans for random problems, with no GPU.
#include <gtest/gtest.h>

#include <bit>
#include <random>
#include <set>
#include <tuple>

#include "rowwise/plan.h"

namespace quantern {
namespace {

constexpr DeviceFacts kH100{
    .compute_capability = 90, .sm_count = 132, .shared_bytes_per_cta = 232448};

class RandomProblems {
 public:
  RowProblem next() {
    RowProblem problem{.prologue = static_cast<PrologueKind>(below(4)),
                       .scaling = static_cast<Scaling>(below(4))};
    int unit = std::array{1, 8, 128, 1024}[below(4)];
    if (problem.prologue == PrologueKind::kHadamard) {
      do {
        problem.hadamard.size = {std::array{1, 12, 20, 28}[below(4)], below(16)};
        unit = problem.hadamard.size.block();
      } while (unit < 2 || unit > kMaxHadamardBlock);
    }
    problem.width = unit * (1 + below(1 << below(8)));
    const int count = 1 + below(1 << below(18));
    const DType dtype = below(3) == 0 ? DType::kFloat32 : DType::kBFloat16;
    problem.rows = count;
    problem.tensors.input = rows(dtype, count, problem.width);
    add_options(problem);
    if (problem.scaling == Scaling::kNone) {
      problem.tensors.out = problem.tensors.input;
      return problem;
    }
    const bool shard =
        problem.scaling == Scaling::kGroup && problem.prologue == PrologueKind::kNone;
    const GroupShape group =
        problem.scaling == Scaling::kGroup ? GroupShape{1, 64 << below(2)} : kPerToken;
    if (below(4) == 0) problem.tensors.out = problem.tensors.input;
    problem.tensors.codes =
        rows(below(2) == 0 ? DType::kInt8 : DType::kFloat8E4M3, count, problem.width);
    problem.grid = make_grid(group, shard ? kChunk * below(4) : 0, problem.tensors.codes);
    problem.grid.scales = rows(DType::kFloat32, count, problem.grid.groups);
    problem.grid.format =
        problem.tensors.codes.dtype == DType::kInt8 ? CodeFormat::kInt8 : CodeFormat::kFp8;
    return problem;
  }

 private:
  void add_options(RowProblem& problem) {
    const Rows& input = problem.tensors.input;
    if (problem.prologue == PrologueKind::kNorm) {
      problem.tensors.weight = rows(input.dtype, 1, problem.width);
      problem.norm.rounds_once = below(2) == 0;
      if (below(2) == 0) problem.tensors.sum = problem.tensors.second = input;
    } else if (problem.prologue == PrologueKind::kGate) {
      problem.tensors.second = input;
      if (below(2) == 0) {
        problem.counts = rows(DType::kInt32, 1, 1);
        problem.expert_rows = problem.rows;
      }
    }
  }

  int below(int end) { return static_cast<int>(random_() % end); }
  Rows rows(DType dtype, int count, int width) {
    return rows_of(contiguous_view(&memory_, dtype, {count, width}));
  }

  std::mt19937 random_{0};
  alignas(16) char memory_ = 0;
};

TEST(RowPlan, NamesACompiledKernelThatFitsAndCoversEveryRow) {
  RandomProblems problems;
  for (int trial = 0; trial < 200000; ++trial) {
    const RowProblem problem = problems.next();
    const RowPlan plan = plan_rows(problem, kH100);
    const int block = problem.hadamard.size.block();
    const int span = plan.lead + problem.width;
    SCOPED_TRACE(testing::Message()
                 << problem.rows << " x " << problem.width << ", block " << block);

    ASSERT_TRUE(is_compiled(plan.variant, problem.tensors.input.dtype, plan.prologue));
    ASSERT_LE(plan.team * plan.teams, plan.variant.max_team(plan.prologue));
    ASSERT_EQ(plan.team * plan.teams % kWarpSize, 0);
    ASSERT_TRUE(plan.team % kWarpSize == 0 || std::has_single_bit<unsigned>(plan.team));
    ASSERT_LE(plan.teams * plan.team_shared_bytes, kH100.shared_bytes_per_cta);
    ASSERT_TRUE(plan.variant.general() || plan.team_tiles == 1);

    // With counts, CTAs loop over their expert's rows.
    const int row_ctas = ceil_div(problem.rows, plan.teams);
    ASSERT_TRUE(plan.row_ctas <= row_ctas &&
                plan.row_ctas >= (problem.counts.present() ? 1 : row_ctas));
    ASSERT_EQ(plan.tile_columns % kBlock, 0);
    ASSERT_LE(plan.tile_columns, plan.team * plan.variant.chunks * kChunk);
    ASSERT_EQ(plan.column_ctas * plan.team_tiles, ceil_div(span, plan.tile_columns));
    ASSERT_TRUE(plan.column_ctas == 1 || !problem.reduces_rows());
    ASSERT_LE(plan.rows_that_look_ahead + plan.rows_ahead, problem.rows);

    // A sum's order must not depend on the plan, and a Hadamard block must stay within its team.
    if (problem.prologue == PrologueKind::kNorm && plan.team_tiles > 1) {
      ASSERT_EQ(plan.tile_columns, kSumFanIn * kSegment);
    }
    const HadamardPlan& hadamard = plan.hadamard;
    ASSERT_TRUE(plan.tile_columns >= span || hadamard.parts * plan.tile_columns % block == 0);
    ASSERT_EQ(plan.team_tiles % hadamard.parts, 0);
    ASSERT_EQ((hadamard.first_order * hadamard.second_order) << hadamard.register_bits, block);
    ASSERT_GE(plan.team * kChunk, 1 << hadamard.register_bits);
  }
}

TEST(RowPlan, SelectsEveryCompiledVariant) {
  RandomProblems problems;
  std::set<std::tuple<DType, PrologueForm, ptrdiff_t>> selected;
  for (int trial = 0; trial < 200000; ++trial) {
    const RowProblem problem = problems.next();
    const RowPlan plan = plan_rows(problem, kH100);
    selected.emplace(problem.tensors.input.dtype, plan.prologue,
                     std::ranges::find(kRowVariants, plan.variant) - kRowVariants.begin());
  }
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (int form = 0; form < kPrologueForms; ++form) {
      for (ptrdiff_t index = 0; index < std::ssize(kRowVariants); ++index) {
        EXPECT_EQ(selected.contains({dtype, PrologueForm{form}, index}),
                  is_compiled(kRowVariants[index], dtype, PrologueForm{form}))
            << "dtype " << static_cast<int>(dtype) << ", form " << form << ", variant " << index;
      }
    }
  }
}

TEST(RowPlan, FitsTheSmallestSharedMemory) {
  constexpr int kLargestBlock = 24576;
  RandomProblems problems;
  for (int trial = 0; trial < 50000; ++trial) {
    const RowProblem problem = problems.next();
    const RowPlan plan = plan_rows(problem, {86, 84, kLeastSharedBytes});
    ASSERT_EQ(plan.teams * plan.team_shared_bytes <= kLeastSharedBytes,
              problem.hadamard.size.block() <= kLargestBlock);
  }
}

}  // namespace
}  // namespace quantern
