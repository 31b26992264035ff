#include <algorithm>
#include <span>
#include <vector>

#include "numerics/activation.h"
#include "numerics/formats.h"
#include "rowwise/backends.h"

namespace quantern {
namespace {

/// Below this many values, waking the threads takes longer than the work.
constexpr int64_t kParallelValues = 1 << 13;

bool is_large(const Rows& rows) { return int64_t{rows.count} * rows.width >= kParallelValues; }

/// One row of FP32, BF16 or FP16 values.
class FloatRow {
 public:
  FloatRow(const Rows& rows, int row) : rows_(rows), start_(rows.offset(row)) {}

  float operator[](int column) const { return read_float(rows_.data, rows_.dtype, index(column)); }
  void set(int column, float value) const {
    write_float(rows_.data, rows_.dtype, index(column), value);
  }

 private:
  [[nodiscard]] int64_t index(int column) const { return start_ + column * rows_.column_stride; }

  const Rows& rows_;
  int64_t start_;
};

// ------------------------------------------------------------------------------------- prologues

void normalize(const RowProblem& problem, int row, std::span<float> values) {
  const NormOptions& norm = problem.norm;
  const DType dtype = problem.tensors.input.dtype;
  if (problem.tensors.second.present()) {
    const FloatRow residual(problem.tensors.second, row);
    const FloatRow sum(problem.tensors.sum, row);
    for (int column = 0; column < problem.width; ++column) {
      values[column] = round_to(dtype, values[column] + residual[column]);
      sum.set(column, values[column]);
    }
  }
  double squares = 0;
  for (const float value : values) squares += value * value;
  const float factor = 1 / std::sqrt(static_cast<float>(squares) * norm.inverse_width + norm.eps);
  const FloatRow weights(problem.tensors.weight, 0);
  for (int column = 0; column < problem.width; ++column) {
    const float unit = values[column] * factor;
    if (!problem.tensors.weight.present()) {
      values[column] = unit;
    } else {
      values[column] = norm.rounds_once ? unit * (norm.weight_offset + weights[column])
                                        : round_to(dtype, unit) * weights[column];
    }
  }
}

void gate(const RowProblem& problem, int row, std::span<float> values) {
  const FloatRow up(problem.tensors.second, row);
  with_activation(problem.activation, [&](auto activate) {
    for (int column = 0; column < problem.width; ++column) {
      values[column] = round_to(problem.tensors.input.dtype, activate(values[column])) * up[column];
    }
  });
}

void rotate(const HadamardOptions& hadamard, std::span<float> values) {
  const auto count = static_cast<int>(values.size());
  for (int bit = 0; bit < hadamard.size.bits; ++bit)
    hadamard_pass<2>(values.data(), count, 2, 1 << bit);
  hadamard_pass<12, 20, 28>(values.data(), count, hadamard.size.outer, 1 << hadamard.size.bits);
  for (float& value : values) value *= hadamard.scale;
}

void apply_prologue(const RowProblem& problem, int row, std::span<float> values) {
  const FloatRow input(problem.tensors.input, row);
  for (int column = 0; column < problem.width; ++column) values[column] = input[column];
  if (problem.prologue == PrologueKind::kNone) return;
  if (problem.prologue == PrologueKind::kNorm) normalize(problem, row, values);
  if (problem.prologue == PrologueKind::kGate) gate(problem, row, values);
  if (problem.prologue == PrologueKind::kHadamard) rotate(problem.hadamard, values);
  for (float& value : values) value = round_to(problem.tensors.input.dtype, value);
}

// ------------------------------------------------------------------------------------ quantizers

struct Range {
  int first;
  int end;
};

Range columns_of(const ScaleGrid& grid, int group, int width) {
  const int origin = group * grid.group_columns - grid.offset;
  return {std::max(origin, 0), std::min(origin + grid.group_columns, width)};
}

Extent extent_of(std::span<const float> values, CodeFormat format) {
  Extent extent;
  for (const float value : values) extent.include(value);
  return format == CodeFormat::kInt8WithZeroPoint ? extent
                                                  : Extent{std::max(extent.above, extent.below)};
}

void quantize_row(const RowProblem& problem, int row, std::span<const float> values) {
  const ScaleGrid& grid = problem.grid;
  const ScaleRow scales(grid, row / grid.group_rows);
  const int64_t start = problem.tensors.codes.offset(row);
  for (int group = 0; group < grid.groups; ++group) {
    const auto [first, end] = columns_of(grid, group, problem.width);
    Coding coding;
    if (problem.scaling == Scaling::kStatic) {
      coding = {Division(scales.scale(group)), scales.zero_point(group)};
    } else {
      coding =
          coding_of(extent_of(values.subspan(first, end - first), grid.format), grid.format,
                    problem.power_of_two, problem.scale_ub != nullptr ? *problem.scale_ub : kNoCap);
      scales.store(group, coding, grid.format);
    }
    for (int column = first; column < end; ++column) {
      const float quotient = coding.by_scale(values[column]);
      static_cast<uint8_t*>(
          problem.tensors.codes.data)[start + column * problem.tensors.codes.column_stride] =
          grid.format == CodeFormat::kFp8 ? Float8E4M3::encode(quotient)
                                          : int8_code(quotient, coding.zero_point);
    }
  }
}

bool is_masked(const RowProblem& problem, int row) {
  return problem.counts.present() &&
         row % problem.expert_rows >= problem.counts.at<int32_t>(0, row / problem.expert_rows);
}

}  // namespace

void row_op_on_cpu(const RowProblem& problem) {
#pragma omp parallel if (is_large(problem.tensors.input))
  {
    std::vector<float> values;
#pragma omp for
    for (int row = 0; row < problem.rows; ++row) {
      if (is_masked(problem, row)) continue;
      values.resize(problem.width);
      apply_prologue(problem, row, values);
      if (problem.tensors.out.present()) {
        const FloatRow out(problem.tensors.out, row);
        for (int column = 0; column < problem.width; ++column) out.set(column, values[column]);
      }
      if (problem.scaling != Scaling::kNone) quantize_row(problem, row, values);
    }
  }
}

void find_scales_on_cpu(const RowProblem& problem) {
  const ScaleGrid& grid = problem.grid;
  const Rows& input = problem.tensors.input;
  for (int group_row = 0; group_row < grid.scales.count; ++group_row) {
    const int first_row = group_row * grid.group_rows;
    const int end_row = std::min(first_row + grid.group_rows, input.count);
    for (int group = 0; group < grid.groups; ++group) {
      const Range columns = columns_of(grid, group, input.width);
      uint32_t peak = 0;
#pragma omp parallel for reduction(max : peak) if (is_large(input))
      for (int row = first_row; row < end_row; ++row) {
        const FloatRow values(input, row);
        for (int column = columns.first; column < columns.end; ++column) {
          peak = std::max(peak, problem.scaling == Scaling::kTensor
                                    ? finite_magnitude_bits(values[column])
                                    : magnitude_bits(values[column]));
        }
      }
      ScaleRow(grid, group_row)
          .store(group, coding_of({peak}, grid.format, problem.power_of_two), grid.format);
    }
  }
}

void dequantize_on_cpu(const DequantizeProblem& problem) {
  const ScaleGrid& grid = problem.grid;
#pragma omp parallel for if (is_large(problem.out))
  for (int row = 0; row < problem.out.count; ++row) {
    const ScaleRow scales(grid, row / grid.group_rows);
    const FloatRow out(problem.out, row);
    for (int column = 0; column < problem.out.width; ++column) {
      const float code = grid.format == CodeFormat::kFp8
                             ? Float8E4M3::decode(problem.codes.at<uint8_t>(row, column))
                             : static_cast<float>(problem.codes.at<int8_t>(row, column));
      out.set(column, scales.value_of(code, grid.group_of(column)));
    }
  }
}

}  // namespace quantern
