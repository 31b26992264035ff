// The row kernel: load a tile, apply a prologue, then store it, quantize it, or both.
//
// A CTA is blockDim.y teams of blockDim.x threads. A row that fits a team's registers is read once.
// The general variant reads a wider one again for each sum or extent over the row.
//
// A prologue's `load` starts its loads, and `apply` gives the tile's values. One that needs the
// whole row first has `survey` for each tile, and `reload` for a tile that it has not kept.
//
// Before the wait the kernel works out addresses and prefetches to L2. Where Overlap allows, it
// also loads a norm's weights.
#pragma once

#include <tuple>

#include "device/overlap.cuh"
#include "device/rowwise/elementwise.cuh"
#include "device/rowwise/hadamard.cuh"
#include "device/rowwise/norm.cuh"
#include "device/rowwise/quantizer.cuh"

namespace quantern {

template <class Shape, PrologueForm kForm>
using PrologueOf = std::tuple_element_t<
    int(kForm), std::tuple<NoPrologue<Shape>, NormPrologue<Shape, false>, NormPrologue<Shape, true>,
                           GatePrologue<Shape>, GatePrologue<Shape>, HadamardPrologue<Shape, false>,
                           HadamardPrologue<Shape, true>>>;

/// Whether a tile is a whole row in every plan, which saves working out where it lies.
template <class Shape, class Prologue>
inline constexpr bool kWholeRows =
    !Shape::kGeneral && (Prologue::kSurveysRow || Shape::kScaling == Scaling::kToken);

/// Every thread of the CTA calls this, with a row or without.
template <class Shape, class Prologue>
__device__ __forceinline__ void process_row(const RowParams& params, int row, bool has_row,
                                            int column_cta) {
  const RowProblem& problem = params.problem;
  const RowPlan& plan = params.plan;
  constexpr bool kWhole = kWholeRows<Shape, Prologue>;
  const int tiles = Shape::kGeneral ? plan.team_tiles : 1;
  const Scaling scaling = Shape::scaling(problem);
  const int start = kWhole ? 0 : column_cta * tiles * plan.tile_columns - plan.lead;
  // A thread without a row still loads a static scale, so it takes that of row 0.
  const Place first(params, has_row || scaling != Scaling::kStatic ? row : 0, has_row, start,
                    kWhole ? problem.width : min(problem.width, start + plan.tile_columns));
  Prologue prologue(params, first);
  if (params.overlap.early_weights || plan.crowds_sms) {
    prologue.prefetch(first, row < plan.rows_that_look_ahead ? plan.rows_ahead : 0);
  }
  const auto start_loads = [&] {
    await_inputs();
    if (plan.crowds_sms || !params.overlap.early_weights) release_successor(params.overlap);
    prologue.load(first);
  };
  // A chained kernel has time on its hands before the wait. Another starts as its predecessor ends,
  // and does the rest of its set-up behind its loads.
  if (!params.overlap.early_weights) start_loads();
  const TileAccess<Shape> out(Shape::tensors(params).out, first);
  TileQuantizer<Shape> quantizer(params, first, has_row);
  if (params.overlap.early_weights) {
    if (!plan.crowds_sms) release_successor(params.overlap);
    prologue.load_weights(first);
    start_loads();
  }
  quantizer.load_given();

  const bool resident = tiles == 1;
  Tile<Shape> values;
  if constexpr (Prologue::kSurveysRow) {
    for (int t = 0; t < tiles; ++t) {
      if (t > 0) prologue.load(first.after(t, params));
      prologue.survey(first.after(t, params));
    }
  }
  const auto produce = [&](const Place& place) {
    if constexpr (Prologue::kSurveysRow) {
      if (!resident) prologue.reload(place);
    } else if (!resident) {
      prologue.load(place);
    }
    values = prologue.apply(place);
  };
  if (resident || scaling == Scaling::kToken) {
    for (int t = 0; t < tiles; ++t) {
      produce(first.after(t, params));
      if (Shape::kGeneral && scaling == Scaling::kToken) quantizer.survey(values);
    }
  }
  for (int t = 0; t < tiles; ++t) {
    const Place place = first.after(t, params);
    if (!resident) produce(place);
    const bool stores =
        Shape::kAnyOutput ? Shape::tensors(params).out.present() : scaling == Scaling::kNone;
    if (stores) out.store(place, values);
    if (scaling != Scaling::kNone) quantizer.write(values, place);
  }
}

template <size_t kVariant, PrologueForm kForm>
inline constexpr int kMaxThreads = kRowVariants[kVariant].max_team(kForm);

/// Left to choose, ptxas saves registers at the price of waits or spills. Ten small CTAs have 48
/// for each thread, with which they still fit beside a GEMM.
constexpr int least_ctas(RowVariant variant, PrologueForm form) {
  if (variant.max_team(form) == kCtaThreads) return 10;
  return variant.general() || form == PrologueForm::kNorm || form == PrologueForm::kGate ? 1 : 0;
}

template <size_t kVariant, PrologueForm kForm>
inline constexpr int kLeastCtas = least_ctas(kRowVariants[kVariant], kForm);

template <class T, size_t kVariant, PrologueForm kForm>
__global__ void __launch_bounds__(kMaxThreads<kVariant, kForm>, kLeastCtas<kVariant, kForm>)
    row_op(const __grid_constant__ RowParams params) {
  using Shape = TileShape<T, kVariant>;
  using Prologue = PrologueOf<Shape, kForm>;
  const int row_cta =
      kWholeRows<Shape, Prologue> ? blockIdx.x : params.by_column_ctas.divide(blockIdx.x);
  const int column_cta = blockIdx.x - row_cta * params.plan.column_ctas;
  if constexpr (kForm != PrologueForm::kMaskedGate) {
    const int row = row_cta * blockDim.y + threadIdx.y;
    process_row<Shape, Prologue>(params, row, row < params.problem.rows, column_cta);
  } else {
    // The counts are known only now, so an expert's CTAs loop over its rows.
    const RowProblem& problem = params.problem;
    const int expert = row_cta % problem.counts.width;
    await_inputs();
    release_successor(params.overlap);
    const int count = min(__ldca(&problem.counts.at<int32_t>(0, expert)), problem.expert_rows);
    const int step = params.plan.row_ctas / problem.counts.width * blockDim.y;
    for (int first = row_cta / problem.counts.width * blockDim.y; first < count; first += step) {
      const int row = first + threadIdx.y;
      process_row<Shape, Prologue>(params, expert * problem.expert_rows + row, row < count,
                                   column_cta);
      // The next row reuses the scratch.
      if (Shape::scaling(params.problem) == Scaling::kToken) __syncthreads();
    }
  }
}

}  // namespace quantern
