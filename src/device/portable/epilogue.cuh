// The portable kernel's totals meet in shared memory, and leave by rows.
#pragma once

#include "device/portable/channel.cuh"
#include "device/portable/tokens.cuh"

namespace quantern {

/// All threads use one together. Each finishes one channel of some tokens.
template <class Sum>
class PortableEpilogue {
 public:
  __device__ PortableEpilogue(const PortableGemm& gemm, const PortableTiling& tiling,
                              int first_channel, int tile_channels)
      : tiling_(tiling),
        tile_channels_(tile_channels),
        channel_(gemm, first_channel + own_channel() - gemm.first_output()) {}

  /// Before `run`.
  __device__ void load_channel(int expert) {
    if (channel_.exists() && tiling_.splits == 1) channel_.load(expert);
  }

  template <int kColumns>
  __device__ void run(Fragment<kColumns, Sum>& totals, int strip, int group, int tokens) const {
    __syncthreads();  // All warps have left the stages.
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      staged(group, fragment_column(i / 4, i % 2),
             strip * kStripChannels + i / 2 % 2 * 8 + lane_index() / 4) = totals.values[i];
    }
    __syncthreads();
    if (!channel_.exists()) return;
    const int shift = log2_of(tile_channels_);
    const int first = threadIdx.x >> shift;
    const int step = blockDim.x >> shift;
    if (tiling_.splits > 1) {
      const int origin = TileTokens::record(0).target;
#pragma unroll 4
      for (int token = first; token < tokens; token += step)
        channel_.partial(blockIdx.y, origin + token) = staged(0, token, own_channel());
      return;
    }
#pragma unroll 1
    for (int token = first; token < tokens; token += step) {
      const TileToken& own = TileTokens::record(token);
      channel_.write(own.target, own.scales, [&](int part) { return total_of(token, part); });
    }
  }

 private:
  __device__ int own_channel() const { return threadIdx.x & (tile_channels_ - 1); }

  __device__ Sum& staged(int group, int token, int channel) const {
    return reinterpret_cast<Sum*>(
        shared_base() +
        tiling_.stages_at())[(group * tiling_.columns + token) * tiling_.total_pitch() + channel];
  }

  __device__ Sum total_of(int token, int part) const {
    const int channel = part * tile_channels_ + own_channel();
    Sum total = staged(0, token, channel);
#pragma unroll
    for (int group = 1; group < kMaxPortableWarps; ++group) {
      if (group >= tiling_.k_groups) break;
      total += staged(group, token, channel);
    }
    return total;
  }

  const PortableTiling& tiling_;
  int tile_channels_;
  OutputChannel<Sum> channel_;
};

}  // namespace quantern
