#include <algorithm>
#include <array>

#include "gemm/backends.h"
#include "numerics/formats.h"

namespace quantern {
namespace {

constexpr int kTileTokens = 32;
constexpr int kTileChannels = 16;

using Block = std::array<float, kBlock>;

/// One K block of a row, with zeros where the row ends inside it.
void decode_block(const Rows& rows, int row, int first_column, Block& values) {
  static const auto kValueOfCode = [] {
    std::array<float, 256> table{};
    for (uint32_t code = 0; code < table.size(); ++code) table[code] = Float8E4M3::decode(code);
    return table;
  }();
  const uint8_t* codes = &rows.at<uint8_t>(row, 0);
  const int begin = std::max(first_column, 0);
  const int end = std::min(first_column + kBlock, rows.width);
  if (end - begin < kBlock) values.fill(0);
  for (int column = begin; column < end; ++column) {
    values[column - first_column] = kValueOfCode[codes[column * rows.column_stride]];
  }
}

/// Independent lanes let the compiler vectorize without changing the order of the sum.
float dot(const Block& a, const Block& b) {
  constexpr int kLanes = 16;
  std::array<float, kLanes> lanes{};
  for (int first = 0; first < kBlock; first += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += a[first + lane] * b[first + lane];
  }
  for (int lane = 0; lane < 4; ++lane) {
    lanes[lane] = (lanes[lane] + lanes[lane + 4]) + (lanes[lane + 8] + lanes[lane + 12]);
  }
  return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
}

void compute_tile(const GemmProblem& problem, int first_token, int first_channel) {
  const GemmOutput& out = problem.out;
  const int tokens = std::min(kTileTokens, out.tokens - first_token);
  const int channels = std::min(kTileChannels, out.channels - first_channel);
  std::array<std::array<float, kTileChannels>, kTileTokens> totals{};
  std::array<Block, kTileChannels> weights;
  Block token_values;

  for (int block = 0; block < problem.weight_scales.blocks; ++block) {
    const int first_column = block * kBlock - problem.k_offset;
    for (int channel = 0; channel < channels; ++channel) {
      decode_block(problem.weights, first_channel + channel, first_column, weights[channel]);
    }
    for (int token = 0; token < tokens; ++token) {
      decode_block(problem.tokens, first_token + token, first_column, token_values);
      const float token_scale = problem.token_scales.values(first_token + token, block);
      for (int channel = 0; channel < channels; ++channel) {
        const int scale_row = (problem.n_offset + first_channel + channel) / kBlock;
        totals[token][channel] += dot(token_values, weights[channel]) *
                                  (token_scale * problem.weight_scales.values(scale_row, block));
      }
    }
  }
  for (int channel = 0; channel < channels; ++channel) {
    const float bias = out.bias.data == nullptr
                           ? 0.0F
                           : read_float(&out.bias(0, first_channel + channel), out.dtype, 0);
    for (int token = 0; token < tokens; ++token) {
      out.values(first_token + token, first_channel + channel) =
          encode_16bit(totals[token][channel] + bias, out.dtype);
    }
  }
}

}  // namespace

void block_gemm_on_cpu(const GemmProblem& problem) {
#pragma omp parallel for collapse(2)
  for (int token = 0; token < problem.out.tokens; token += kTileTokens) {
    for (int channel = 0; channel < problem.out.channels; channel += kTileChannels) {
      compute_tile(problem, token, channel);
    }
  }
}

}  // namespace quantern
