// The private layout of weight-only weights.
//
// A record holds a strip of 16 channels over one K block, which is what a warp multiplies in a
// step. Records lie block by block, so a tile of any width is one bulk copy per block. In a record:
//
//   codes   512-byte vectors, 16 bytes for each lane, in the order of wgmma's register operand
//   groups  for each: 16 scales, then 16 zero points unless the codes are FP8
//
// A group longer than a block is repeated in each. Symmetric 8-bit channels have no groups: their
// scales follow the last record. INT8 codes and zero points are signed, and padding has the value
// 0.
#pragma once

#include <algorithm>
#include <array>

#include "numerics/common.h"
#include "quantern/weight_only.h"

namespace quantern {

inline constexpr int kStripChannels = 16;
inline constexpr int kLeastGroup = 32;

QUANTERN_HOST_DEVICE constexpr int bits_of(WeightCode code) {
  return code == WeightCode::kInt4 ? 4 : 8;
}

/// A place within a record.
struct RecordCell {
  int channel;
  int column;
};

struct PackedLayout {
  WeightCode code = WeightCode::kInt4;
  DType scale_dtype = DType::kFloat16;
  int channels = 0;
  int width = 0;
  int groups = 0;  ///< In a record.
  int group_bytes = 0;
  int record_bytes = 0;

  PackedLayout() = default;
  /// Requires a checked format.
  explicit constexpr PackedLayout(const WeightFormat& format)
      : code(format.code),
        scale_dtype(format.scale_dtype),
        channels(static_cast<int>(format.channels)),
        width(static_cast<int>(format.width)),
        groups(groups_in_record(format)),
        group_bytes(scale_bytes() + (code == WeightCode::kFp8 ? 0 : kStripChannels)),
        record_bytes(code_bytes() + groups * group_bytes) {}

  [[nodiscard]] constexpr int bits() const { return bits_of(code); }
  [[nodiscard]] constexpr int strips() const { return ceil_div(channels, kStripChannels); }
  [[nodiscard]] constexpr int blocks() const { return ceil_div(width, kBlock); }
  [[nodiscard]] constexpr int code_bytes() const { return kStripChannels * kBlock * bits() / 8; }
  [[nodiscard]] constexpr int scale_bytes() const {
    return kStripChannels * size_in_bytes(scale_dtype);
  }
  [[nodiscard]] constexpr int64_t record(int strip, int block) const {
    return (int64_t{block} * strips() + strip) * record_bytes;
  }
  /// As a tensor: one row would pass kMaxWidth.
  [[nodiscard]] constexpr std::array<int64_t, 2> shape() const { return {bytes() / 16, 16}; }
  [[nodiscard]] constexpr int64_t bytes() const {
    return record(0, blocks()) + (groups == 0 ? int64_t{strips()} * scale_bytes() : 0);
  }

  /// The `slot`-th code, from the lowest bits, of a record's `word`-th 32 bits. A register of the
  /// operand is two neighbouring columns. Integers keep them 16 bits apart, where one mask takes
  /// both; FP8 keeps them together, for its conversion instruction.
  [[nodiscard]] constexpr RecordCell cell(int word, int slot) const {
    const int pairs = 16 / bits();
    const bool together = code == WeightCode::kFp8;
    const int pair = (word / 128 * 4 + word % 4) * pairs + (together ? slot / 2 : slot % pairs);
    const int lane = word / 4 % kWarpSize;
    return {lane / 4 + pair % 2 * 8,
            pair / 2 * 8 + lane % 4 * 2 + (together ? slot % 2 : slot / pairs)};
  }

  /// Where the scale of a weight lies.
  [[nodiscard]] constexpr int64_t scale_at(int channel, int column) const {
    const int64_t first =
        groups == 0 ? record(0, blocks()) + int64_t{channel / kStripChannels} * scale_bytes()
                    : group_at(channel, column);
    return first + place_in_group(channel) * size_in_bytes(scale_dtype);
  }

  [[nodiscard]] constexpr bool stores_zero_points() const {
    return groups > 0 && code != WeightCode::kFp8;
  }
  [[nodiscard]] constexpr int64_t zero_point_at(int channel, int column) const {
    return group_at(channel, column) + scale_bytes() + place_in_group(channel);
  }

 private:
  static constexpr int groups_in_record(const WeightFormat& format) {
    if (format.group_size != WeightFormat::kPerChannel) {
      return static_cast<int>(std::max<int64_t>(kBlock / format.group_size, 1));
    }
    return format.code == WeightCode::kInt4 || format.has_zero_points ? 1 : 0;
  }

  /// A lane's two channels are neighbours.
  static constexpr int place_in_group(int channel) { return channel % 8 * 2 + channel / 8 % 2; }

  [[nodiscard]] constexpr int64_t group_at(int channel, int column) const {
    return record(channel / kStripChannels, column / kBlock) + code_bytes() +
           column % kBlock * groups / kBlock * group_bytes;
  }
};

}  // namespace quantern
