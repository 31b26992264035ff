// How MLA decode divides its work. The device works it out, since only it knows the lengths.
//
// A worker is a CTA for each group of rows, and what it takes of one sequence is a piece: a run of
// tiles. The pieces of a split sequence leave partial results in consecutive slots.
#pragma once

#include "mla/problem.h"
#include "quantern/launch.h"
#include "runtime/device.h"

namespace quantern {

/// The most rows of a CTA, and the tokens that it takes at once.
struct MlaTile {
  int rows;
  int tokens;

  /// An empty sequence has a tile too, which writes its results.
  [[nodiscard]] constexpr int count(int length) const {
    return static_cast<int>(std::max(ceil_div<unsigned>(length, tokens), 1U));
  }
  /// Whether it has more rows than one mma.sync.
  [[nodiscard]] constexpr bool is_wide() const { return rows > 16; }

  friend constexpr bool operator==(MlaTile, MlaTile) = default;
};

inline constexpr MlaTile kNarrowTile{16, 32};
inline constexpr MlaTile kWideTile{64, 48};
/// For 32 or 64 rows on a card without wgmma.
constexpr MlaTile portable_tile(int rows) { return {rows, kNarrowTile.tokens}; }

/// A sequence has at most a piece for each, and the merging kernel loads all at once.
inline constexpr int kMaxWorkers = 160;
/// Of sequences x the capacity of one, which keeps costs within 31 bits.
inline constexpr int64_t kMaxTableTokens = int64_t{1} << 34;
/// The shortest piece of the batch-invariant mode, other than a sequence's last.
inline constexpr int kLeastInvariantTiles = 12;

/// What the host fixes, from shapes alone.
struct MlaPlan {
  int groups = 0;
  int workers = 0;
  Divisor by_groups{1};
  /// Those that are dealt out to whole sequences, before rounding up. Zero if that is not tried.
  float dealt_workers = 0;
  /// Those that a batch of equal lengths takes. A few less may spare all of them a second piece.
  int even_workers = 0;
  int fixed_cost = 0;  ///< In tiles: to load a sequence's queries and to write its results.
  /// Not zero in the batch-invariant mode, where a sequence's own length fixes its pieces.
  int most_pieces = 0;
  MlaTile tile = kNarrowTile;
  int64_t slots = 0;

  [[nodiscard]] constexpr int ctas() const { return workers * groups; }
};

MlaPlan plan_mla(const MlaProblem& problem, bool batch_invariant, const DeviceFacts& device);

struct Piece {
  int sequence;
  SequenceLength length;
  int first_tile;
  int end_tile;
  int index;  ///< Among the `count` of its sequence.
  int count;
  int first_slot;  ///< Of its sequence.
};

/// Balances any batch. Sequences lie end to end on a line of costs, each with the fixed cost and
/// then one for each tile. Every worker takes the pieces that start in its equal stretch of that
/// line.
class Stretch {
 public:
  Stretch() = default;  ///< An empty one.

  /// The line starts after the first fixed cost, since every worker has one.
  constexpr Stretch(const MlaPlan& plan, int total_cost, int workers, int worker)
      : share_(static_cast<int>(ceil_div<unsigned>(total_cost - plan.fixed_cost, workers))),
        cursor_(worker * share_),
        end_(cursor_ + share_) {}

  /// Sequences whose costs add up to at most this may be skipped.
  [[nodiscard]] constexpr int skippable_cost(const MlaPlan& plan) const {
    return cursor_ - start_ + plan.fixed_cost;
  }
  [[nodiscard]] constexpr int sequence() const { return sequence_; }
  constexpr void skip(int sequences, int cost) {
    sequence_ += sequences;
    start_ += cost;
  }

  QUANTERN_HOST_DEVICE bool next(const MlaProblem& problem, const MlaPlan& plan, MlaTile tile,
                                 Piece& piece) {
    QUANTERN_NO_UNROLL
    while (std::max(cursor_, start_) < end_ && sequence_ < problem.sequences) {
      const SequenceLength length = problem.length(sequence_);
      const int tiles = tile.count(length.tokens);
      // The sequence is cut at multiples of `size` from `lead` before its start.
      int size = share_;
      const int first_worker = quotient(start_, size);
      int lead = start_ - first_worker * size;
      // The next split sequence starts with this one's last worker or later, so slots stay apart.
      int first_slot = 2 * first_worker;
      if (plan.most_pieces > 0) {
        size = std::max(quotient(tiles - 1, plan.most_pieces) + 1, +kLeastInvariantTiles);
        lead = 0;
        first_slot = sequence_ * plan.most_pieces;
      }
      const auto pieces_before = [&](int end) {
        return end <= 0 ? 0 : quotient(lead + end - 1, size) + 1;
      };
      const int index = pieces_before(cursor_ - start_);
      const int cut = index * size - lead;
      piece = {sequence_,
               length,
               std::max(cut, 0),
               std::min(cut + size, tiles),
               index,
               pieces_before(tiles),
               first_slot};
      const bool is_ours = piece.first_tile < std::min(end_ - start_, tiles);
      cursor_ = std::max(cursor_, start_ + piece.end_tile);
      if (piece.end_tile == tiles) skip(1, tiles + plan.fixed_cost);
      if (is_ours) return true;
    }
    return false;
  }

 private:
  static constexpr int quotient(unsigned dividend, unsigned divisor) {
    return static_cast<int>(dividend / divisor);
  }

  int share_ = 0;
  int cursor_ = 0;  ///< All pieces that start earlier are done, or another worker's.
  int end_ = 0;
  int sequence_ = 0;
  int start_ = 0;  ///< Of that sequence's tiles.
};

/// For each 64 columns of a row. The values are FP16, scaled to its range, since FP32 would double
/// the traffic.
struct alignas(8) PartialScales {
  static constexpr int kColumns = 64;
  static constexpr int kPerRow = kLatentWidth / kColumns;

  float log2_sum;
  float factor;  ///< From the stored values to the piece's own attention.
};

struct Partials {
  PartialScales* scales = nullptr;  ///< [slots, rows, kPerRow]
  uint16_t* values = nullptr;       ///< [slots, rows, kLatentWidth]
};

/// What each kernel of a call is given.
struct MlaCall {
  Overlap overlap;
  MlaPlan plan;
  MlaProblem problem;
  Partials partials;
};

}  // namespace quantern
