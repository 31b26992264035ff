#include <vector>

#include "mla/backends.h"
#include "numerics/formats.h"
#include "numerics/running_attention.h"

namespace quantern {
namespace {

using Attention = RunningAttention<kEntryWidth, kLatentWidth>;
using Entry = Attention::Row;

/// The rows that share each decoded entry.
constexpr int kRowsAtOnce = 16;

Entry query_of(const MlaProblem& problem, int sequence, int row) {
  Entry values;
  for (int column = 0; column < kEntryWidth; ++column) {
    const Queries& part = column < kLatentWidth ? problem.q_nope : problem.q_pe;
    values[column] = read_float(problem.query(part, sequence, row), problem.dtype,
                                column % kLatentWidth * part.strides[3]);
  }
  return values;
}

Entry cached(const PagedCache& cache, DType dtype, int page, int token) {
  const uint8_t* const stored = cache.entry(page, token);
  Entry values;
  for (int column = 0; column < kEntryWidth; ++column) {
    values[column] = cache.fp8() ? Float8E4M3::decode(stored[column]) * *cache.scale
                                 : read_float(stored, dtype, column);
  }
  return values;
}

void attend_rows(const MlaProblem& problem, int sequence, int first_row) {
  const int count = std::min(problem.rows - first_row, kRowsAtOnce);
  const int origin = sequence * problem.rows + first_row;
  std::vector<Attention> rows;
  rows.reserve(count);
  for (int row = 0; row < count; ++row)
    rows.emplace_back(query_of(problem, sequence, first_row + row));

  const SequenceLength length = problem.length(sequence);
  for (int token = 0; token < length.tokens; ++token) {
    const int page = problem.page(sequence, length, token);
    if (!problem.cache.has(page)) {
      for (Attention& row : rows) row.poison();
      break;
    }
    const Entry entry = cached(problem.cache, problem.dtype, page, token);
    for (int row = 0; row < count; ++row) {
      if (token < length.tokens - problem.hidden_from(first_row + row))
        rows[row].add(entry, entry, problem.softmax_scale);
    }
  }
  for (int row = 0; row < count; ++row) {
    for (int column = 0; column < kLatentWidth; ++column)
      problem.out(origin + row, column) = encode_16bit(rows[row].value(column), problem.dtype);
    if (problem.lse != nullptr) problem.lse[origin + row] = rows[row].lse();
  }
}

}  // namespace

void attend_on_cpu(const MlaProblem& problem) {
  const int groups = ceil_div(problem.rows, kRowsAtOnce);
#pragma omp parallel for schedule(dynamic)
  for (int task = 0; task < problem.sequences * groups; ++task)
    attend_rows(problem, task / groups, task % groups * kRowsAtOnce);
}

void write_on_cpu(const CacheWriteProblem& problem) {
  for (int token = 0; token < problem.latent.count; ++token) {
    uint8_t* const entry = problem.entry_of(token);
    if (entry == nullptr) continue;
    for (int column = 0; column < kEntryWidth; ++column) {
      const float value = value_at(column < kLatentWidth ? problem.latent : problem.rope, token,
                                   column % kLatentWidth);
      if (problem.cache.fp8()) {
        entry[column] = Float8E4M3::encode(value / *problem.cache.scale);
      } else {
        write_float(entry, problem.latent.dtype, column, value);
      }
    }
  }
}

}  // namespace quantern
