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
template <class Bits, class Decode>
void decode_block(const Rows& rows, int row, int first_column, Block& values, Decode decode) {
  const Bits* codes = &rows.at<Bits>(row, 0);
  const int begin = std::max(first_column, 0);
  const int end = std::min(first_column + kBlock, rows.width);
  if (end - begin < kBlock) values.fill(0);
  for (int column = begin; column < end; ++column) {
    values[column - first_column] = decode(codes[column * rows.column_stride]);
  }
}

void decode_block(const Rows& rows, int row, int first_column, Block& values) {
  static const auto kValueOfCode = [] {
    std::array<float, 256> table{};
    for (uint32_t code = 0; code < table.size(); ++code) table[code] = Float8E4M3::decode(code);
    return table;
  }();
  if (rows.dtype == DType::kFloat8E4M3) {
    decode_block<uint8_t>(rows, row, first_column, values,
                          [](uint8_t code) { return kValueOfCode[code]; });
  } else if (rows.dtype == DType::kInt8) {
    decode_block<int8_t>(rows, row, first_column, values,
                         [](int8_t code) { return static_cast<float>(code); });
  } else {
    decode_block<uint16_t>(rows, row, first_column, values,
                           [&](const uint16_t& bits) { return read_float(&bits, rows.dtype, 0); });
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

/// The operands of a direct kind, as values.
template <class Scales>
struct DirectBlocks {
  const DirectProblem<Scales>& problem;

  [[nodiscard]] int count() const {
    return ceil_div(problem.k_offset + problem.weights.width, kBlock);
  }

  void decode_weights(int first_channel, int channels, int block, Strip& values) const {
    for (int channel = 0; channel < channels; ++channel) {
      decode_block(problem.weights, first_channel + channel, first_column(block), values[channel]);
    }
  }

  void decode_token(int token, int block, Block& values) const {
    decode_block(problem.tokens, token, first_column(block), values);
  }

  [[nodiscard]] int first_column(int block) const { return block * kBlock - problem.k_offset; }
};

/// How the sums of blocks become an output, where they only need adding up.
struct PlainTotals {
  using Total = float;

  static float scale(int /*token*/, int /*channel*/, int /*block*/) { return 1; }
  static float finish(float total, int /*token*/, int /*channel*/) { return total; }
};

struct BlockFp8Blocks : DirectBlocks<BlockFp8Scales>, PlainTotals {
  [[nodiscard]] float scale(int token, int channel, int block) const {
    return problem.scales.tokens.values(token, block) *
           problem.scales.weights.values((problem.n_offset + channel) / kBlock, block);
  }
};

struct ScaledBlocks : DirectBlocks<TotalScales>, PlainTotals {
  /// FP32 holds the sum of an INT8 block exactly, and this their total.
  using Total = double;

  [[nodiscard]] float finish(double total, int token_index, int channel_index) const {
    if (!problem.scales.channels.present()) return static_cast<float>(total);
    const TotalScales::Token token = problem.scales.token(token_index);
    const TotalScales::Channel channel = problem.scales.channel(channel_index);
    const float sum =
        problem.weights.dtype == DType::kInt8
            ? centered(static_cast<int32_t>(total), token.zero_point, channel.weight_sum)
            : static_cast<float>(total);
    return scaled(sum, token.scale, channel.scale);
  }
};

/// Weight-only operands. The weights stay in FP32, which is exact for all but the widest scales.
struct WeightOnlyBlocks : PlainTotals {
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
};

template <class Blocks>
void compute_tile(const Blocks& blocks, int first_token, int first_channel) {
  const GemmOutput& out = blocks.problem.out;
  const int tokens = std::min(kTileTokens, out.tokens - first_token);
  const int channels = std::min(kTileChannels, out.channels - first_channel);
  std::array<std::array<typename Blocks::Total, kTileChannels>, kTileTokens> totals{};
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
      const int row = first_token + token;
      const int column = first_channel + channel;
      const float value = blocks.finish(totals[token][channel], row, column) + bias;
      if (out.wide) {
        out.wide_value(row, column) = value;
      } else {
        out.values(row, column) = encode_16bit(value, out.dtype);
      }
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

void gemm_on_cpu(const BlockFp8Problem& problem) { compute_tiles(BlockFp8Blocks{{problem}, {}}); }
void gemm_on_cpu(const ScaledProblem& problem) { compute_tiles(ScaledBlocks{{problem}, {}}); }
void gemm_on_cpu(const WeightOnlyProblem& problem) { compute_tiles(WeightOnlyBlocks{{}, problem}); }

void word_task_on_cpu(const WordTask& any_task) {
  std::visit([](const auto& task) { for_each_word(task); }, any_task);
}

}  // namespace quantern
