#include <algorithm>
#include <array>
#include <span>

#include "gemm/backends.h"
#include "numerics/formats.h"

namespace quantern {
namespace {

constexpr int kTileTokens = 32;
constexpr int kTileChannels = kStripChannels;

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

using Strip = std::array<Block, kTileChannels>;

/// Block-FP8 operands, as values and the scale of their product.
struct BlockFp8Blocks {
  const GemmProblem& problem;

  [[nodiscard]] int count() const { return problem.weight_scales.blocks; }

  void decode_weights(int first_channel, int channels, int block, Strip& values) const {
    for (int channel = 0; channel < channels; ++channel) {
      decode_block(problem.weights, first_channel + channel, first_column(block), values[channel]);
    }
  }

  void decode_token(int token, int block, Block& values) const {
    decode_block(problem.tokens, token, first_column(block), values);
  }

  [[nodiscard]] float scale(int token, int channel, int block) const {
    return problem.token_scales.values(token, block) *
           problem.weight_scales.values((problem.n_offset + channel) / kBlock, block);
  }

  [[nodiscard]] int first_column(int block) const { return block * kBlock - problem.k_offset; }
};

/// Weight-only operands. The weights stay in FP32, which is exact for all but the widest scales.
struct WeightOnlyBlocks {
  const WeightOnlyProblem& problem;

  [[nodiscard]] int count() const { return problem.weight.layout.blocks(); }

  void decode_weights(int first_channel, int channels, int block, Strip& values) const {
    const PackedCodes& weight = problem.weight;
    const int first_column = block * kBlock;
    const int columns = std::min(weight.layout.width - first_column, kBlock);
    if (columns < kBlock) values = {};
    for (int word = 0; word < weight.record_words(); ++word) {
      weight.for_each_code(weight.word(first_channel / kStripChannels, block, word),
                           [&](int channel, int column, uint32_t code) {
                             values[channel - first_channel][column - first_column] =
                                 weight.number(code);
                           });
    }
    for (int channel = 0; channel < channels; ++channel) {
      for (int first = 0; first < columns; first += kLeastGroup) {
        const float zero_point =
            weight.number(weight.zero_point(first_channel + channel, first_column + first));
        const float scale = weight.scale(first_channel + channel, first_column + first);
        for (float& value :
             std::span(values[channel]).subspan(first, std::min(kLeastGroup, columns - first))) {
          value = (value - zero_point) * scale;
        }
      }
    }
  }

  void decode_token(int token, int block, Block& values) const {
    const Rows& rows = problem.tokens;
    const uint16_t* row = &rows.at<uint16_t>(token, 0);
    for (int i = 0, column = block * kBlock; i < kBlock; ++i, ++column) {
      values[i] = column < rows.width
                      ? read_float(row, rows.dtype,
                                   problem.weight.stored_column(column) * rows.column_stride)
                      : 0.0F;
    }
  }

  static float scale(int /*token*/, int /*channel*/, int /*block*/) { return 1; }
};

template <class Blocks>
void compute_tile(const Blocks& blocks, int first_token, int first_channel) {
  const GemmOutput& out = blocks.problem.out;
  const int tokens = std::min(kTileTokens, out.tokens - first_token);
  const int channels = std::min(kTileChannels, out.channels - first_channel);
  std::array<std::array<float, kTileChannels>, kTileTokens> totals{};
  Strip weights;
  Block token_values;

  for (int block = 0; block < blocks.count(); ++block) {
    blocks.decode_weights(first_channel, channels, block, weights);
    for (int token = 0; token < tokens; ++token) {
      blocks.decode_token(first_token + token, block, token_values);
      for (int channel = 0; channel < channels; ++channel) {
        totals[token][channel] += dot(token_values, weights[channel]) *
                                  blocks.scale(first_token + token, first_channel + channel, block);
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

template <class Blocks>
void compute_tiles(const Blocks& blocks) {
  const GemmOutput& out = blocks.problem.out;
#pragma omp parallel for collapse(2)
  for (int token = 0; token < out.tokens; token += kTileTokens) {
    for (int channel = 0; channel < out.channels; channel += kTileChannels) {
      compute_tile(blocks, token, channel);
    }
  }
}

template <class Task>
void for_each_word(const Task& task) {
  const PackedCodes& packed = task.packed;
#pragma omp parallel for collapse(2)
  for (int strip = 0; strip < packed.layout.strips(); ++strip) {
    for (int block = 0; block < packed.layout.blocks(); ++block) {
      for (int word = 0; word < packed.record_words(); ++word)
        task(packed.word(strip, block, word));
    }
  }
}

}  // namespace

void gemm_on_cpu(const GemmProblem& problem) { compute_tiles(BlockFp8Blocks{problem}); }
void gemm_on_cpu(const WeightOnlyProblem& problem) { compute_tiles(WeightOnlyBlocks{problem}); }

void word_task_on_cpu(const WordTask& any_task) {
  std::visit([](const auto& task) { for_each_word(task); }, any_task);
}

}  // namespace quantern
