// Conversions between stored and packed weights. Each is a function of one word of packed codes,
// which both backends call for all words in any order.
#pragma once

#include <algorithm>
#include <variant>

#include "gemm/packed_layout.h"
#include "numerics/formats.h"
#include "runtime/rows.h"

namespace quantern {

/// Words of codes are numbered across all records.
struct PackedWord {
  int first_channel;
  int first_column;
  int index;  ///< Within its record.
  int64_t offset;
};

/// A checked PackedWeight.
struct PackedCodes {
  PackedLayout layout;
  uint8_t* bytes = nullptr;
  const int32_t* order = nullptr;

  [[nodiscard]] constexpr int record_words() const { return layout.code_bytes() / 4; }
  [[nodiscard]] constexpr int slots() const { return 32 / layout.bits(); }
  [[nodiscard]] constexpr uint32_t mask() const { return (1U << layout.bits()) - 1; }
  /// Turns an unsigned code into a packed one, and back.
  [[nodiscard]] constexpr uint32_t flipped(uint32_t code) const {
    return layout.code == WeightCode::kInt8 ? code ^ 0x80U : code;
  }
  [[nodiscard]] constexpr uint32_t default_zero_point() const {
    return layout.code == WeightCode::kFp8 ? 0 : 1U << (layout.bits() - 1);
  }

  [[nodiscard]] constexpr PackedWord word(int strip, int block, int index) const {
    return {strip * kStripChannels, block * kBlock, index, layout.record(strip, block) + 4 * index};
  }

  /// The column of the activations that a packed one meets. No order, however wrong, leaves a row.
  [[nodiscard]] QUANTERN_HOST_DEVICE int stored_column(int column) const {
    return order == nullptr ? column : std::clamp(order[column], 0, layout.width - 1);
  }

  /// Calls `visit(channel, column, unsigned code)` for all of a word but its padding.
  template <class Visit>
  QUANTERN_HOST_DEVICE void for_each_code(PackedWord word, Visit visit) const {
    uint32_t bits = 0;
    memcpy(&bits, bytes + word.offset, sizeof(bits));
    for (int slot = 0; slot < slots(); ++slot, bits >>= layout.bits()) {
      const RecordCell cell = layout.cell(word.index, slot);
      const int channel = word.first_channel + cell.channel;
      const int column = word.first_column + cell.column;
      if (channel < layout.channels && column < layout.width) {
        visit(channel, column, flipped(bits & mask()));
      }
    }
  }

  [[nodiscard]] QUANTERN_HOST_DEVICE uint32_t zero_point(int channel, int column) const {
    if (!layout.stores_zero_points()) return default_zero_point();
    return flipped(bytes[layout.zero_point_at(channel, column)]);
  }

  [[nodiscard]] QUANTERN_HOST_DEVICE float scale(int channel, int column) const {
    return read_float(bytes + layout.scale_at(channel, column), layout.scale_dtype, 0);
  }

  /// Of a code or a zero point.
  [[nodiscard]] QUANTERN_HOST_DEVICE float number(uint32_t code) const {
    return layout.code == WeightCode::kFp8 ? Float8E4M3::decode(code) : static_cast<float>(code);
  }
};

/// Where AWQ keeps each of a word's 8 channels.
constexpr int awq_slot(int channel) { return channel / 2 + channel % 2 * 4; }

/// A checked CodeMatrix.
struct StoredCodes {
  Rows rows;
  Packing packing = Packing::kBytes;
  int offset = 0;

  /// The code is in the lowest `bits` bits.
  [[nodiscard]] QUANTERN_HOST_DEVICE uint32_t read(int channel, int column, int bits) const {
    if (packing == Packing::kBytes) return rows.matrix<uint8_t>()(channel, column) + offset;
    const int shift = bits == 4 ? 3 : 2;
    const bool by_columns = packing == Packing::kAlongColumns;
    int slot = (by_columns ? column : channel) & ((1 << shift) - 1);
    if (packing == Packing::kAwq) slot = awq_slot(slot);
    const uint32_t word = rows.matrix<uint32_t>()(by_columns ? channel : channel >> shift,
                                                  by_columns ? column >> shift : column);
    return (word >> slot * bits) + offset;
  }
};

/// A checked StoredWeight, beside its packed form.
struct WeightPair {
  PackedCodes packed;
  StoredCodes codes;
  Rows scales;
  StoredCodes zero_points;  ///< Its rows may be absent.
  int group_size = 0;       ///< A channel's is its padded width.

  [[nodiscard]] QUANTERN_HOST_DEVICE uint8_t* stored_scale(int channel, int column) const {
    const int64_t element =
        channel * scales.strides[0] + column / group_size * scales.column_stride;
    return static_cast<uint8_t*>(scales.data) + element * size_in_bytes(scales.dtype);
  }

  /// The first words of a record each see to one channel of one group, too.
  template <class Visit>
  QUANTERN_HOST_DEVICE void with_group(PackedWord word, Visit visit) const {
    const int groups = packed.layout.groups;
    const int group = word.index / kStripChannels;
    if (groups > 0 ? group >= groups : group > 0 || word.first_column > 0) return;
    visit(word.first_channel + word.index % kStripChannels,
          word.first_column + group * kBlock / std::max(groups, 1));
  }
};

struct PackWord : WeightPair {
  QUANTERN_HOST_DEVICE void operator()(PackedWord word) const {
    const PackedLayout& layout = packed.layout;
    uint32_t bits = 0;
    for (int slot = 0; slot < packed.slots(); ++slot) {
      const RecordCell cell = layout.cell(word.index, slot);
      const int channel = word.first_channel + cell.channel;
      const int column = word.first_column + cell.column;
      const uint32_t code = exists(channel, column)
                                ? codes.read(channel, packed.stored_column(column), layout.bits())
                                : zero_point(channel, column);
      bits |= packed.flipped(code & packed.mask()) << slot * layout.bits();
    }
    memcpy(packed.bytes + word.offset, &bits, sizeof(bits));
    pack_group(word);
  }

  QUANTERN_HOST_DEVICE void pack_group(PackedWord word) const {
    const PackedLayout& layout = packed.layout;
    with_group(word, [&](int channel, int column) {
      for (int byte = 0; byte < size_in_bytes(scales.dtype); ++byte) {
        packed.bytes[layout.scale_at(channel, column) + byte] =
            exists(channel, column) ? stored_scale(channel, column)[byte] : 0;
      }
      if (layout.stores_zero_points()) {
        packed.bytes[layout.zero_point_at(channel, column)] =
            packed.flipped(zero_point(channel, column) & packed.mask());
      }
    });
  }

 private:
  [[nodiscard]] constexpr bool exists(int channel, int column) const {
    return channel < packed.layout.channels && column < packed.layout.width;
  }

  /// Padding shares the zero point of the group that it completes.
  [[nodiscard]] QUANTERN_HOST_DEVICE uint32_t zero_point(int channel, int column) const {
    const int group = column / group_size;
    if (!zero_points.rows.present() || !exists(channel, group * group_size)) {
      return packed.default_zero_point();
    }
    return zero_points.read(channel, group, packed.layout.bits());
  }
};

struct UnpackWord : WeightPair {
  QUANTERN_HOST_DEVICE void operator()(PackedWord word) const {
    const PackedLayout& layout = packed.layout;
    packed.for_each_code(word, [&](int channel, int column, uint32_t code) {
      codes.rows.matrix<uint8_t>()(channel, packed.stored_column(column)) =
          (code - codes.offset) & packed.mask();
    });
    with_group(word, [&](int channel, int column) {
      if (channel >= layout.channels || column >= layout.width || column % group_size != 0) return;
      memcpy(stored_scale(channel, column), packed.bytes + layout.scale_at(channel, column),
             size_in_bytes(scales.dtype));
      if (zero_points.rows.present()) {
        zero_points.rows.matrix<uint8_t>()(channel, column / group_size) =
            (packed.zero_point(channel, column) - zero_points.offset) & packed.mask();
      }
    });
  }
};

struct DequantizeWord {
  PackedCodes packed;
  Rows out;

  QUANTERN_HOST_DEVICE void operator()(PackedWord word) const {
    packed.for_each_code(word, [&](int channel, int column, uint32_t code) {
      write_float(out.data, out.dtype,
                  channel * out.strides[0] + packed.stored_column(column) * out.column_stride,
                  (packed.number(code) - packed.number(packed.zero_point(channel, column))) *
                      packed.scale(channel, column));
    });
  }
};

using WordTask = std::variant<PackWord, UnpackWord, DequantizeWord>;

}  // namespace quantern
