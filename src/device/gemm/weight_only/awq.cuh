// Weights in AutoAWQ's layout, on their way into shared memory and out of it.
//
// A stage holds 128 rows of K, then their groups' rows of scales, and of zero points. A transposing
// load gives each lane 4 channels at two neighbouring columns, of which each warp of a pair
// takes 2.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "device/gemm/weight_only/packed.cuh"
#include "gemm/problem.h"
#include "runtime/checks.h"

namespace quantern {

struct AwqSource {
  const uint8_t* codes;
  int64_t block_bytes;
  int64_t code_bytes;
  int touches;
  CacheHint hint;
  PackedLayout layout;
  int row_bytes;  ///< Of the tile's codes, and of its zero points.
  int swizzle_bytes;
  int scales_offset;
  int zeros_offset;
  int stage_bytes;
  Divisor by_group_blocks;
  BlockGroups scale_groups;
  BlockGroups zero_groups;
  CUtensorMap codes_map;
  CUtensorMap scales_map;
  CUtensorMap zeros_map;

  AwqSource(const AwqWeight& weight, int channels, Prefetch prefetch, CacheHint hint)
      : codes(static_cast<const uint8_t*>(weight.codes.data)),
        block_bytes(kBlock * 4 * weight.codes.strides[0]),
        code_bytes(4 * (weight.codes.offset(weight.codes.count - 1) + weight.codes.width)),
        touches(prefetch.bytes / WeightPrefetch::kTouchBytes),
        hint(hint),
        layout(weight.layout),
        row_bytes(channels / 2),
        swizzle_bytes(std::has_single_bit<unsigned>(row_bytes) ? row_bytes : 16),
        scales_offset(kBlock * row_bytes),
        zeros_offset(scales_offset + round_up(layout.groups * 2 * channels, 128)),
        stage_bytes(scales_offset + layout.groups * (2 * channels + row_bytes)),
        by_group_blocks(ceil_div(weight.group_size, kBlock)),
        scale_groups(layout.groups, 2 * channels),
        zero_groups(layout.groups, row_bytes) {}

  Status encode(const AwqWeight& weight) {
    QUANTERN_TRY(encode_plain_map(weight.codes, kBlock, row_bytes, swizzle_bytes > 16, codes_map));
    QUANTERN_TRY(encode_plain_map(weight.scales, layout.groups, 4 * row_bytes, false, scales_map));
    return encode_plain_map(weight.zero_points, layout.groups, row_bytes, false, zeros_map);
  }

  class Loader;
  class Reader;
  static constexpr OperandFormat kFormat{WeightKind::kAwq};

  /// A tile's part of a row is short, so the tiles share out the first rows as whole ones.
  __device__ WeightPrefetch::Loads prefetch(int /*first_channel*/, int first_block) const {
    return WeightPrefetch::for_each_touch(touches, [&](int touch) -> uint32_t {
      const int64_t offset = first_block * block_bytes +
                             int64_t{touch * gridDim.y + blockIdx.y} * WeightPrefetch::kTouchBytes;
      return offset < code_bytes ? touch_256_bytes(codes + offset, uint64_t(hint)) : 0;
    });
  }

  __device__ void prefetch_maps() const {
    cute::prefetch_tma_descriptor(&codes_map);
    cute::prefetch_tma_descriptor(&scales_map);
    cute::prefetch_tma_descriptor(&zeros_map);
  }
};

/// One thread's loads of a tile. All that lies outside the weight arrives as zero.
class AwqSource::Loader {
 public:
  __device__ Loader(const AwqSource& source, int first_channel, int /*channels*/)
      : source_(source), first_channel_(first_channel) {}

  __device__ void load(const Ring& ring, int block, int /*blocks*/) const {
    // The maps count 16-bit units.
    const auto copy = [&](const CUtensorMap& map, int offset, int unit, int row) {
      cute::SM90_TMA_LOAD_3D::copy(&map, ring.full_barrier(), uint64_t(source_.hint),
                                   shared_at(ring.codes() + offset), unit, row, 0);
    };
    const int group = source_.by_group_blocks.divide(block) * source_.layout.groups;
    ring.expect(source_.stage_bytes);
    copy(source_.codes_map, 0, first_channel_ / 4, block * kBlock);
    copy(source_.scales_map, source_.scales_offset, first_channel_, group);
    copy(source_.zeros_map, source_.zeros_offset, first_channel_ / 4, group);
  }

 private:
  const AwqSource& source_;
  unsigned first_channel_;
};

class AwqSource::Reader {
 public:
  /// `row` is the warp's first.
  __device__ Reader(const AwqSource& source, int row) : source_(source) {
    const int first_byte = unsigned(row) / 32 * 16;
    const int byte = unsigned(row) / kWarpRows % 2;
    codes_ = pinned(swizzled(lane_index() * source.row_bytes + first_byte, source.swizzle_bytes));
    selector_ = pinned(0x6240 + byte * 0x1111);
    scales_ = pinned(source.scales_offset + 2 * channel_of(row + lane_index() / 4));
    zeros_ = pinned(source.zeros_offset + first_byte + lane_index() / 4 * 2 + byte);
  }

  /// The channel that a row of wgmma holds.
  __device__ static int channel_of(unsigned row) {
    return row / 32 * 32 + row % 8 / 2 * 8 + row / 16 % 2 * 4 + row / 8 % 2 * 2 + row % 2;
  }

  /// As packed words.
  __device__ void load_codes(uint32_t (&words)[4], SharedAddress stage, int part) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SharedAddress rows = stage + codes_ + (2 * part + half) * 32 * source_.row_bytes;
      uint32_t octets[4];
      cute::SM75_U16x8_LDSM_T::copy(*shared_at<cute::uint128_t>(rows), octets[0], octets[1],
                                    octets[2], octets[3]);
      words[2 * half] = permute_bytes(octets[0], octets[1], selector_);
      words[2 * half + 1] = permute_bytes(octets[2], octets[3], selector_);
    }
  }

  template <class Dequantize>
  __device__ GroupBits group(SharedAddress stage, int quarter) const {
    const auto* scales =
        shared_at<uint16_t>(stage + scales_ + source_.scale_groups.offset(quarter));
    const uint32_t zeros =
        *shared_at<uint8_t>(stage + zeros_ + source_.zero_groups.offset(quarter));
    return {
        {scales[0] | uint32_t{scales[2]} << 16}, zeros | zeros << 12, source_.layout.scale_dtype};
  }

  __device__ static float2 channel_scales(int /*channel*/) { return {}; }

 private:
  const AwqSource& source_;
  int codes_;
  uint32_t selector_;
  int scales_;
  int zeros_;
};

}  // namespace quantern
