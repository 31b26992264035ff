// Sums a decode tile's K slices in a fixed order and stores the result.
//
// The slices meet in shared memory as patches. A warp then sums a strip: the patches of 8 channels,
// across all tokens. In a cluster each strip has an owner, to which the other CTAs push their sums.
// An owner exits only once these have arrived, so nobody writes to a CTA that has gone.
#pragma once

#include "device/convert.cuh"
#include "device/gemm/decode_params.cuh"
#include "device/gemm/mma.cuh"

namespace quantern {

/// How the sums of a strip become outputs, for a format whose mainloop leaves nothing to do.
template <bool kWideOutputs = false>
struct PlainSums {
  using Sum = float;
  static constexpr bool kMayBeWide = kWideOutputs;

  /// The lane's sums are of this channel from now on.
  __device__ void enter(int /*channel*/) {}
  __device__ float finish(float sum, int /*patch*/, int /*odd*/) const { return sum; }
};

template <int kColumns, class Sums = PlainSums<>>
class DecodeEpilogue {
 public:
  __device__ DecodeEpilogue(const DecodeParams& params, const DecodeWork& work,
                            const MathRole& role, int warp, Sums sums = {})
      : params_(params), work_(work), warp_(warp), sums_(sums) {
    const DecodeLayout& layout = params.layout;
    const int tokens = params.tiling.tokens;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const MathRole::Row row = role.rows[half];
      const int token = fragment_column(0, 0) - row.stacked_block * tokens;
      const int in_strip = kColumns == 8 ? 4 * token : (token >> 3) * kPatchBytes + 4 * (token & 7);
      patches_[half] = pinned(shared_address(
          (role.first_block + row.stacked_block) * layout.slice_bytes +
          (row.channel >> 3) * layout.strip_bytes + in_strip + (row.channel & 7) * 32));
      first_token_[half] = pinned(row.used ? token : tokens);
    }
    const GemmOutput& out = params.out;
    const int token = work.origin.token + lane_index() / 4;
    const int channel = work.origin.channel + 8 * warp + fragment_column(0, 0);
    target_ = pinned(out.values.data + token * out.values.row_stride + channel);
    tokens_left_ = pinned(min(out.tokens, work.origin.token + tokens) - token);
    channels_left_ = pinned(out.channels - channel);
    source_ = pinned(shared_address(warp * layout.strip_bytes + 8 * lane_index()));
    enter(warp);
    if (params.tiling.splits > 1 && cute::elect_one_sync()) {
#pragma unroll 1
      for (int strip = warp; has_strip(strip); strip += warps()) {
        Barrier::init(shared_at<uint64_t>(barrier(strip)), 1);
        Barrier::arrive_and_expect_tx(shared_at<uint64_t>(barrier(strip)),
                                      (params.tiling.splits - 1) * layout.strip_bytes);
      }
      cutlass::arch::fence_barrier_init();
    }
  }

  __device__ Sums& sums() { return sums_; }

  /// All math threads call this.
  __device__ void run(Fragment<kColumns>& totals) {
    const DecodeLayout& layout = params_.layout;
    const bool clustered = params_.tiling.splits > 1;
    // Patches and inboxes overwrite the rings, so their readers must be done first.
    if (clustered) cute::cluster_arrive_relaxed();
    sync_math_threads(params_);
    write_patches(totals);
    sync_math_threads(params_);
    if (clustered) cute::cluster_wait();
    if (!has_strip(warp_)) return;
#pragma unroll 1
    for (int strip = warp_;;) {
      Strip sums{};
      add(sums, source_, params_.tiling.slices(), layout.slice_bytes);
      if (!clustered || exchange(sums, strip)) store(sums, strip);
      strip += warps();
      if (!has_strip(strip)) return;
      source_ += warps() * layout.strip_bytes;
      target_ += 8 * warps();
      channels_left_ -= 8 * warps();
      enter(strip);
    }
  }

 private:
  static constexpr int kPatches = kColumns / 8;  ///< In a strip, at most.

  /// A lane holds two tokens of one channel from each patch.
  struct Strip {
    float2 patches[kPatches];
  };

  __device__ bool has_patch(int patch) const {
    return patch == 0 || 8 * patch < params_.tiling.tokens;
  }
  __device__ SharedAddress barrier(int strip) const {
    return shared_address(params_.layout.inbox_barriers + 8 * strip);
  }

  __device__ bool has_strip(int strip) const { return 8 * strip < params_.tiling.channels; }
  __device__ int warps() const { return unsigned(params_.math_threads) / kWarpSize; }

  /// Only the columns of a row's own block mean anything.
  __device__ void write_patches(Fragment<kColumns>& totals) const {
    using Value = std::conditional_t<kColumns == 8, float, float2>;  // A lone token has no pair.
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += sizeof(Value) / 4) {
      const int half = i / 2 % 2;
      Value value;
      memcpy(&value, &totals.values[i], sizeof(Value));
      if (unsigned(first_token_[half] + i / 4 * 8 + i % 2) < params_.tiling.tokens) {
        *shared_at<Value>(patches_[half] + i / 4 * kPatchBytes + i % 2 * 4) = value;
      }
    }
  }

  /// Adds `count` strips from shared memory.
  __device__ void add(Strip& sums, SharedAddress source, int count, int stride_bytes) const {
    constexpr int kAtOnce = std::clamp(16 / kPatches, 1, 4);
#pragma unroll 1
    do {
      Strip terms[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, source += stride_bytes) {
#pragma unroll
        for (int patch = 0; patch < kPatches; ++patch) {
          if ((i == 0 || i < count) && has_patch(patch)) {
            terms[i].patches[patch] = *shared_at<float2>(source + patch * kPatchBytes);
          }
        }
      }
#pragma unroll
      for (const Strip& term : terms) {
#pragma unroll
        for (int patch = 0; patch < kPatches; ++patch) {
          add_to<typename Sums::Sum>(sums.patches[patch].x, term.patches[patch].x);
          add_to<typename Sums::Sum>(sums.patches[patch].y, term.patches[patch].y);
        }
      }
      count -= kAtOnce;
    } while (count > 0);
  }

  /// Completes the sums and returns true if this CTA owns the strip; sends them away if not.
  __device__ bool exchange(Strip& sums, int strip) const {
    const DecodeLayout& layout = params_.layout;
    const int senders = params_.tiling.splits - 1;
    const int index = params_.by_splits.divide(strip);
    const int owner = strip - index * params_.tiling.splits;
    const int inbox = layout.inboxes + index * senders * layout.strip_bytes;
    if (owner == work_.rank) {
      Barrier::wait(shared_at<uint64_t>(barrier(strip)), 0);
      add(sums, shared_address(inbox + 8 * lane_index()), senders, layout.strip_bytes);
      return true;
    }
    const int slot = inbox + (work_.rank - (work_.rank > owner)) * layout.strip_bytes;
    const SharedAddress target =
        cute::set_block_rank(shared_address(slot + 8 * lane_index()), owner);
    const SharedAddress counter = cute::set_block_rank(barrier(strip), owner);
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      if (!has_patch(patch)) break;
      push_to_cluster(target + patch * kPatchBytes, sums.patches[patch], counter);
    }
    return false;
  }

  __device__ int channel_in(int strip) const {
    return work_.origin.channel + 8 * strip + lane_index() / 4;
  }

  __device__ void enter(int strip) {
    const GemmOutput& out = params_.out;
    const int channel = min(channel_in(strip), out.channels - 1);
    bias_ = out.bias.data == nullptr ? 0 : out.bias(0, channel);
    sums_.enter(channel);
  }

  __device__ float2 outputs(const Strip& sums, int patch) const {
    const float bias = widen(bias_, params_.out.dtype);
    return {sums_.finish(sums.patches[patch].x, patch, 0) + bias,
            sums_.finish(sums.patches[patch].y, patch, 1) + bias};
  }

  __device__ void store_wide(const Strip& sums, int channel) const {
    const GemmOutput& out = params_.out;
    const int end =
        channel < out.channels ? min(out.tokens, work_.origin.token + params_.tiling.tokens) : 0;
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const int token = work_.origin.token + fragment_column(patch, 0);
      const float2 pair = outputs(sums, patch);
      if (token < end) out.wide_value(token, channel) = pair.x;
      if (token + 1 < end) out.wide_value(token + 1, channel) = pair.y;
    }
  }

  __device__ void store(const Strip& sums, int strip) const {
    const GemmOutput& out = params_.out;
    if (Sums::kMayBeWide && out.wide) return store_wide(sums, channel_in(strip));
    const bool whole = out.vectorizable && channels_left_ > 1;
    uint16_t* target = target_;
    // After the transposition a lane holds two channels of one token.
    uint32_t pairs[kPatches];
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch, target += 8 * out.values.row_stride) {
      const float2 pair = outputs(sums, patch);
      pairs[patch] = transpose_8x8(narrow_pair(pair.x, pair.y, out.dtype));
      if (whole && 8 * patch < tokens_left_)
        __stwb(reinterpret_cast<uint32_t*>(target), pairs[patch]);
    }
    if (whole || channels_left_ <= 0) return;
    target = target_;
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch, target += 8 * out.values.row_stride) {
      if (8 * patch >= tokens_left_) return;
      target[0] = pairs[patch];
      if (channels_left_ > 1) target[1] = pairs[patch] >> 16;
    }
  }

  const DecodeParams& params_;
  const DecodeWork& work_;
  int warp_;
  // Of the strip at hand.
  Sums sums_;
  SharedAddress source_;
  uint16_t* target_;
  int tokens_left_;
  int channels_left_;
  uint16_t bias_;
  // Where the thread's own totals go.
  SharedAddress patches_[2];
  int first_token_[2];  ///< Of the thread's first column; out of range for another block's.
};

}  // namespace quantern
