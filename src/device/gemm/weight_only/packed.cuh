// Packed weights (gemm/packed_layout.h) on their way into shared memory, and out of it.
#pragma once

#include "device/convert.cuh"
#include "device/gemm/loader.cuh"
#include "device/gemm/mma.cuh"
#include "device/gemm/weight_only/dequantize.cuh"
#include "gemm/packing.h"

namespace quantern {

/// Which group of a block each quarter of it belongs to.
class BlockGroups {
 public:
  /// Each group follows the one before it by `stride` bytes.
  BlockGroups(int groups, int stride) {
    for (int quarter = 0; quarter < 4; ++quarter) offsets_[quarter] = quarter * groups / 4 * stride;
  }

  __device__ int offset(int quarter) const { return quarter == 0 ? 0 : offsets_[quarter]; }

 private:
  int offsets_[4];
};

/// What the host works out for a kernel.
struct PackedSource {
  const uint8_t* bytes;
  int64_t block_bytes;
  int last_block;
  int channel_bytes;
  int touches;
  int tile_touches;  ///< In one block.
  Divisor by_tile_touches;
  CacheHint hint;
  int strips;
  const uint8_t* channel_scales;  ///< Null for a weight with groups.
  PackedLayout layout;
  BlockGroups groups;

  PackedSource(const PackedCodes& weight, CacheHint hint, int tile_channels, Prefetch prefetch = {})
      : bytes(weight.bytes),
        block_bytes(weight.layout.record(0, 1)),
        last_block(weight.layout.blocks() - 1),
        channel_bytes(weight.layout.record_bytes / kStripChannels),
        touches(prefetch.bytes / WeightPrefetch::kTouchBytes),
        tile_touches(ceil_div(tile_channels * channel_bytes, WeightPrefetch::kTouchBytes)),
        by_tile_touches(tile_touches),
        hint(hint),
        strips(weight.layout.strips()),
        channel_scales(weight.layout.groups == 0 ? bytes + weight.layout.scale_at(0, 0) : nullptr),
        layout(weight.layout),
        groups(layout.groups, layout.group_bytes) {}

  class Loader;
  class Reader;
  static constexpr OperandFormat kFormat{WeightKind::kPacked};

  __device__ void prefetch_maps() const {}

  __device__ WeightPrefetch::Loads prefetch(int first_channel, int first_block) const {
    return WeightPrefetch::for_each_touch(touches, [&](int touch) -> uint32_t {
      const int lap = by_tile_touches.divide(touch);
      const unsigned offset = unsigned(first_channel) * channel_bytes +
                              (touch - lap * tile_touches) * WeightPrefetch::kTouchBytes;
      if (offset >= block_bytes || first_block + lap > last_block) return 0;
      return touch_256_bytes(bytes + (first_block + lap) * block_bytes + offset, uint64_t(hint));
    });
  }
};

/// One thread's loads of a tile's records. Strips past the weight keep stale bytes, which reach
/// only outputs that are dropped.
class PackedSource::Loader {
 public:
  /// The weight starts `offset` bytes into the source.
  __device__ Loader(const PackedSource& source, int first_channel, int channels, int64_t offset = 0)
      : source_(source), pitch_(unsigned(channels) / kStripChannels * source.layout.record_bytes) {
    const int strip = unsigned(first_channel) / kStripChannels;
    start_ = source.bytes + offset + int64_t{strip} * source.layout.record_bytes;
    bytes_ = min(unsigned(channels) / kStripChannels, max(source.strips - strip, 0)) *
             source.layout.record_bytes;
  }

  /// Blocks past K meet zeros, but must hold numbers, so they repeat the last one.
  __device__ void load(const Ring& ring, int first_block, int blocks, int stage_offset = 0) const {
    ring.expect(blocks * bytes_);
    if (bytes_ == 0) return;
    const uint8_t* records = start_ + min(first_block, source_.last_block) * source_.block_bytes;
    SharedAddress target = ring.codes() + stage_offset;
#pragma unroll 1
    for (int block = first_block; block < first_block + blocks; ++block, target += pitch_) {
      bulk_load(target, records, bytes_, ring.full_address(), uint64_t(source_.hint));
      if (block < source_.last_block) records += source_.block_bytes;
    }
  }

 private:
  const PackedSource& source_;
  const uint8_t* start_;
  int pitch_;
  int bytes_;
};

/// A thread's view of its warp's record in a stage.
class PackedSource::Reader {
 public:
  /// `row` is the warp's first, counted through all stacked blocks of the tile.
  __device__ Reader(const PackedSource& source, int row) : source_(source) {
    const PackedLayout& layout = source.layout;
    const int record = unsigned(row) / kStripChannels * layout.record_bytes;
    codes_ = pinned(record + 16 * lane_index());
    scales_ = pinned(record + lane_index() / 4 * 2 * size_in_bytes(layout.scale_dtype));
    zeros_ = pinned(record + layout.scale_bytes() + lane_index() / 4 * 2);
  }

  /// The channel that a row of wgmma holds.
  __device__ static int channel_of(int row) { return row; }

  template <int kWords>
  __device__ void load_codes(uint32_t (&words)[kWords], SharedAddress stage, int part) const {
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) {
      const uint4 vector = load_shared<uint4>(stage + codes_ + (part * kWords / 4 + i) * 512);
      memcpy(words + 4 * i, &vector, sizeof(vector));
    }
  }

  template <class Dequantize>
  __device__ GroupBits group(SharedAddress stage, int quarter) const {
    const SharedAddress start =
        stage + kStripChannels * kBlock * Dequantize::kBits / 8 + source_.groups.offset(quarter);
    const DType dtype = source_.layout.scale_dtype;
    uint2 scales{load_shared<uint32_t>(start + scales_)};
    if constexpr (!Dequantize::kHasNativeScales)
      scales.y = load_shared<uint32_t>(start + scales_ + 4);
    return {scales, __byte_perm(load_shared<uint16_t>(start + zeros_), 0, 0x1100), dtype};
  }

  /// Of `channel`, in the first half of its strip, and of the one 8 further on.
  __device__ float2 channel_scales(unsigned channel) const {
    if (channel >= source_.layout.channels) return {};
    const auto* pairs = reinterpret_cast<const uint32_t*>(source_.channel_scales);
    const unsigned pair = channel / kStripChannels * 8 + channel % 8;
    const DType dtype = source_.layout.scale_dtype;
    if (dtype == DType::kFloat32) return __ldca(reinterpret_cast<const float2*>(pairs) + pair);
    return widen_pair(__ldca(pairs + pair), dtype);
  }

 private:
  const PackedSource& source_;
  int codes_;
  int scales_;
  int zeros_;
};

}  // namespace quantern
