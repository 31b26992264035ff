// Which tile, and which part of K, a CTA works on. Plain C++, so that tests check coverage without
// a GPU.
#pragma once

#include "gemm/decode_tiling.h"
#include "gemm/prefill_tiling.h"
#include "numerics/divisor.h"

namespace quantern {

/// The first token and channel of a tile.
struct TileOrigin {
  int token;
  int channel;
};

/// Shares steps along K evenly between the CTAs of a cluster.
class KSplit {
 public:
  constexpr KSplit(int steps, int splits) : share_(steps / splits), extra_(steps % splits) {}

  [[nodiscard]] constexpr int first(int rank) const {
    return rank * share_ + std::min(rank, extra_);
  }
  [[nodiscard]] constexpr int count(int rank) const { return share_ + (rank < extra_ ? 1 : 0); }

 private:
  int share_;
  int extra_;
};

/// Numbers decode tiles, tokens first, so that those with the same weights run together.
class DecodeSchedule {
 public:
  constexpr DecodeSchedule(const DecodeTiling& tiling, int tokens, int channels)
      : tile_tokens_(tiling.tokens),
        tile_channels_(tiling.channels),
        token_tiles_(ceil_div(tokens, tile_tokens_)),
        tiles_(token_tiles_ * ceil_div(channels, tile_channels_)),
        by_token_tiles_(token_tiles_) {}

  [[nodiscard]] constexpr int tiles() const { return tiles_; }
  [[nodiscard]] constexpr TileOrigin origin(int tile) const {
    const int channel_tile = by_token_tiles_.divide(tile);
    return {(tile - channel_tile * token_tiles_) * tile_tokens_, channel_tile * tile_channels_};
  }

 private:
  int tile_tokens_;
  int tile_channels_;
  int token_tiles_;
  int tiles_;
  Divisor by_token_tiles_;
};

/// Numbers prefill tiles, or pairs of them. The order runs through a band of tokens for each
/// channel, so the band stays in L2 while the weights pass by once.
class PrefillSchedule {
 public:
  constexpr PrefillSchedule(const PrefillTiling& tiling, int tokens, int channels, int n_offset)
      : PrefillSchedule({tiling.tile().tokens, tiling.tile().channels},
                        {tiling.paired ? tiling.tile().tokens : 0, 0}, tiling.band, tokens,
                        channels, n_offset % tiling.tile().scale_run() - tiling.first_channel) {}
  constexpr PrefillSchedule(const PackedPrefillTiling& tiling, int tokens, int channels)
      : PrefillSchedule({tiling.tile().tokens, tiling.tile().channels},
                        {0, tiling.paired ? tiling.tile().channels : 0}, tiling.band, tokens,
                        channels, -tiling.first_channel) {}

  [[nodiscard]] constexpr int tiles() const { return tiles_; }

  /// Channels by which tiles start early, to line up with the scale blocks of a shard. It is
  /// negative behind a head.
  [[nodiscard]] constexpr int lead() const { return lead_; }

  /// The second of a pair may lie wholly past the last token or channel.
  [[nodiscard]] constexpr TileOrigin origin(int tile, int index_in_pair) const {
    const int band = by_band_tiles_.divide(tile);
    const int in_band = tile - band * band_ * columns_;
    const bool last = band == last_band_;
    const int column = last ? by_last_height_.divide(in_band) : by_band_.divide(in_band);
    const int row = band * band_ + in_band - column * (last ? last_height_ : band_);
    return {row * row_tokens_ + index_in_pair * second_.token,
            column * tile_channels_ + index_in_pair * second_.channel - lead_};
  }

 private:
  /// `second` is where the second tile of a pair lies from the first.
  constexpr PrefillSchedule(TileOrigin tile_end, TileOrigin second, int band, int tokens,
                            int channels, int lead)
      : second_(second),
        row_tokens_(tile_end.token + second.token),
        tile_channels_(tile_end.channel + second.channel),
        lead_(lead),
        columns_(ceil_div(lead_ + channels, tile_channels_)),
        tiles_(ceil_div(tokens, row_tokens_) * columns_),
        band_(band),
        last_band_((tiles_ / columns_ - 1) / band_),
        last_height_(tiles_ / columns_ - last_band_ * band_),
        by_band_tiles_(band_ * columns_),
        by_band_(band_),
        by_last_height_(last_height_) {}

  TileOrigin second_;
  int row_tokens_;
  int tile_channels_;
  int lead_;
  int columns_;
  int tiles_;
  int band_;
  int last_band_;
  int last_height_;
  Divisor by_band_tiles_;
  Divisor by_band_;
  Divisor by_last_height_;
};

}  // namespace quantern
