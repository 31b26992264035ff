#include <algorithm>

#include "numerics/formats.h"
#include "quantize/backends.h"

namespace quantern {
namespace {

void quantize_group(const QuantizeProblem& problem, int scale_row, int scale_column) {
  const Rows& input = problem.input;
  const int first_row = scale_row * problem.group_rows;
  const int end_row = std::min(first_row + problem.group_rows, input.count);
  const int origin = scale_column * problem.group_columns - problem.column_offset;
  const int end_column = std::min(origin + problem.group_columns, input.width);
  const auto for_each_value = [&](auto visit) {
    for (int row = first_row; row < end_row; ++row) {
      const int64_t start = input.offset(row);
      for (int column = std::max(origin, 0); column < end_column; ++column) {
        visit(row, column,
              read_float(input.data, input.dtype, start + column * input.column_stride));
      }
    }
  };

  uint32_t peak = 0;
  for_each_value([&](int, int, float value) { peak = std::max(peak, magnitude_bits(value)); });
  const float scale = fp8_scale(peak, problem.power_of_two);
  problem.scales.at<float>(scale_row, scale_column) = scale;
  for_each_value([&](int row, int column, float value) {
    problem.codes.at<uint8_t>(row, column) = Float8E4M3::encode(value / scale);
  });
}

}  // namespace

void quantize_on_cpu(const QuantizeProblem& problem) {
#pragma omp parallel for collapse(2)
  for (int row = 0; row < problem.scales.count; ++row) {
    for (int column = 0; column < problem.scales.width; ++column) {
      quantize_group(problem, row, column);
    }
  }
}

}  // namespace quantern
