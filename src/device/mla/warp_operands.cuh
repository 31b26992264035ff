// A warp's products in the MLA kernels of mma.sync. FP8 codes widen in registers.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "device/gemm/mma.cuh"
#include "device/mla/octets.cuh"
#include "device/mla/output.cuh"

namespace quantern {

inline constexpr int kNarrowOctets = kNarrowTile.tokens / kOctet;

/// Where a part of a warp's outputs turns into rows, padded to spread over the banks.
using PartStaging = uint32_t[kNarrowTile.rows][kPartWidth / 2 + 4];

/// Up to 16 rows, by kParts parts of the latents, each with 8 of the rotated columns. In a part, a
/// lane holds 16 neighbouring columns of two queries, and reads the same of a key. That is not
/// mma's order of columns, but it is the same on both sides.
template <class T, bool kFp8, int kParts = 1>
class WarpOperands {
  static constexpr int kRowBytes = kPartWidth * (kFp8 ? 1 : 2);
  static constexpr int kRowChunks = kRowBytes / kChunk;
  static constexpr int kLaneWords = 8;
  static constexpr int kPartWords = kLaneWords + 1;  ///< The last is of the rotated columns.

 public:
  using Value = MlaValue<T, kFp8>;
  using CacheOctet = Octet<kRowBytes>;
  using Scores = Fragment<kNarrowTile.tokens>;
  using Totals = Fragment<kPartWidth>;

  /// For each 8 columns of the totals: two tokens of each octet.
  struct Latents {
    uint32_t words[Totals::kOctets][kNarrowOctets];
  };

  /// Waits for the inputs. `first_part` is a multiple of kParts.
  __device__ WarpOperands(const MlaProblem& problem, int sequence, PieceRows rows, int first_part) {
    const int start = first_part * CacheOctet::kPartBytes;
    const int rope_column = first_part * kOctet + lane_index() % 4 * 2;
    key_offset_ = pinned(start + CacheOctet::place(lane_index() % 4 * kRowChunks / 4));
    rope_offset_ = pinned(
        kRopePart * CacheOctet::kPartBytes +
        swizzled(lane_index() / 4 * kRowBytes + rope_column * (kRowBytes / kPartWidth), kRowBytes));
    latent_offset_ = pinned(start + lane_index() / kOctet * CacheOctet::kBytes +
                            swizzled(lane_index() % kOctet * kRowBytes, kRowBytes));
    const uint4* latents[2];
    const uint32_t* ropes[2];
    for (int half = 0; half < 2; ++half) {
      const int row = rows.first + min(row_of(half), rows.count - 1);
      latents[half] =
          pinned(reinterpret_cast<const uint4*>(problem.query(problem.q_nope, sequence, row) +
                                                first_part * kPartWidth + lane_index() % 4 * 16));
      ropes[half] = pinned(reinterpret_cast<const uint32_t*>(
          problem.query(problem.q_pe, sequence, row) + rope_column));
    }
    await_inputs();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const uint4* const source = latents[half] + part * kPartWidth / kVector;
        const uint4 vectors[] = {__ldca(source), __ldca(source + 1)};
        memcpy(queries_[half] + part * kPartWords, vectors, sizeof(vectors));
        queries_[half][part * kPartWords + kLaneWords] = __ldca(ropes[half] + part * kOctet / 2);
      }
      // Missing rows are zeros. This also moves the pairs to registers in mma's order, once for
      // all.
#pragma unroll
      for (uint32_t& pair : queries_[half]) pair = row_of(half) < rows.count ? pair : 0;
    }
    if constexpr (kScalesQueries) {
#pragma unroll
      for (int half = 0; half < 2; ++half) scales_[half] = fit_to_half(queries_[half]);
    }
  }

  /// The lane's, among the warp's 16.
  __device__ static int row_of(int half) { return half * kOctet + lane_index() / 4; }

  /// Over the warp's own columns.
  __device__ Scores score(SharedAddress stage) const {
    Scores scores{};
#pragma unroll
    for (int part = 0; part < kParts; ++part) add_products(scores, stage, part);
    if constexpr (kScalesQueries) scores.scale_rows({scales_[0], scales_[1]});
    return scores;
  }

  /// A word of codes has two columns. The even ones go to one octet of the totals, and the odd ones
  /// to the next.
  __device__ Latents load_latents(SharedAddress stage, int part = 0) const {
    Latents latents;
#pragma unroll
    for (int chunk = 0; chunk < kRowChunks; ++chunk) {
      uint32_t (&words)[kNarrowOctets] = latents.words[chunk * Totals::kOctets / kRowChunks];
      cute::SM75_U16x8_LDSM_T::copy(
          *shared_at<cute::uint128_t>(((stage + latent_offset_) ^ chunk * kChunk) +
                                      part * CacheOctet::kPartBytes),
          words[0], words[1], words[2], words[3]);
      if constexpr (kFp8) {
        for (int octet = 0; octet < kNarrowOctets; ++octet) {
          const uint2 columns = widen_word(permute_bytes(words[octet], 0, 0x3120));
          words[octet] = columns.x;
          latents.words[2 * chunk + 1][octet] = columns.y;
        }
      }
    }
    return latents;
  }

  __device__ static void add(Totals& totals, const uint4 (&weights)[2], const Latents& latents) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const uint4 pairs = weights[step];
#pragma unroll
      for (int octet = 0; octet < Totals::kOctets; ++octet) {
        const uint32_t* const words = latents.words[octet] + 2 * step;
        multiply<Mma16>(&totals.at(octet, 0, 0), pairs.x, pairs.y, pairs.z, pairs.w, words[0],
                        words[1]);
      }
    }
  }

  /// `part` counts from the start of a row, and `ends` are of the lane's two.
  __device__ static void write(const PieceOutput<T>& output, Totals& totals, int part,
                               const RowEnd (&ends)[2], PartStaging& staging) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = output.template end_row<2 * Totals::kOctets, 1>(
          row_of(half), ends[half], part, [&](int i) { return totals.at(i / 2, half, i % 2); });
#pragma unroll
      for (int i = 0; i < Totals::kOctets; ++i) {
        const auto [place, values] = output_pair(totals, half, i);
        staging[row_of(half)][place] =
            narrow_pair(values.x * factor, values.y * factor, output.dtype());
      }
    }
    __syncwarp();
    constexpr int kLanes = kPartWidth / kVector;
    constexpr int kRowsAtOnce = kWarpSize / kLanes;
    const int row = lane_index() / kLanes;
    output.template store<kNarrowTile.rows / kRowsAtOnce, kRowsAtOnce>(
        row, part * kPartWidth + lane_index() % kLanes * kVector, [&](int i) {
          return __cvta_generic_to_shared(
              &staging[row + i * kRowsAtOnce][lane_index() % kLanes * 4]);
        });
    __syncwarp();
  }

 private:
  static constexpr bool kScalesQueries = !std::is_same_v<T, Value>;
  static constexpr bool kIsHalf = std::is_same_v<Value, __half>;
  using Mma16 = std::conditional_t<kIsHalf, cute::SM80_16x8x16_F32F16F16F32_TN,
                                   cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  using Mma8 = std::conditional_t<kIsHalf, cute::SM80_16x8x8_F32F16F16F32_TN,
                                  cute::SM80_16x8x8_F32BF16BF16F32_TN>;

  template <class Mma, class... Words>
  __device__ static void multiply(float* sums, Words... words) {
    Mma::fma(sums[0], sums[1], sums[2], sums[3], words..., sums[0], sums[1], sums[2], sums[3]);
  }

  /// The lane's `index`-th pair of neighbouring outputs, and its place among the part's pairs.
  __device__ static std::pair<int, float2> output_pair(Totals& totals, int half, int index) {
    if constexpr (kFp8) {
      const int even = index / 2 * 2;
      return {4 * even + lane_index() % 4 * 2 + index % 2,
              {totals.at(even, half, index % 2), totals.at(even + 1, half, index % 2)}};
    } else {
      return {4 * index + lane_index() % 4, {totals.at(index, half, 0), totals.at(index, half, 1)}};
    }
  }

  /// Returns the scale of the result.
  __device__ static float fit_to_half(uint32_t (&pairs)[kParts * kPartWords]) {
    const auto value = [&](int i) {
      return widen(uint16_t(pairs[i / 2] >> i % 2 * 16), kDTypeOf<T>);
    };
    const HalfRange range = HalfRange::of_row<2 * kParts * kPartWords>(value);
#pragma unroll
    for (int i = 0; i < kParts * kPartWords; ++i)
      pairs[i] =
          narrow_pair(value(2 * i) * range.into, value(2 * i + 1) * range.into, DType::kFloat16);
    return range.back;
  }

  __device__ void add_products(Scores& scores, SharedAddress stage, int part) const {
    uint32_t keys[kNarrowOctets][kPartWords];
#pragma unroll
    for (int octet = 0; octet < kNarrowOctets; ++octet) load_key(stage, octet, part, keys[octet]);
    const uint32_t* const upper = queries_[0] + part * kPartWords;
    const uint32_t* const lower = queries_[1] + part * kPartWords;
#pragma unroll
    for (int word = 0; word <= kLaneWords; word += 2) {
#pragma unroll
      for (int octet = 0; octet < kNarrowOctets; ++octet) {
        float* const sums = &scores.at(octet, 0, 0);
        if (word < kLaneWords) {
          multiply<Mma16>(sums, upper[word], lower[word], upper[word + 1], lower[word + 1],
                          keys[octet][word], keys[octet][word + 1]);
        } else {
          multiply<Mma8>(sums, upper[word], lower[word], keys[octet][word]);
        }
      }
    }
  }

  __device__ void load_key(SharedAddress stage, int octet, int part,
                           uint32_t (&pairs)[kPartWords]) const {
    const int start = octet * CacheOctet::kBytes + part * CacheOctet::kPartBytes;
    const SharedAddress rope =
        ((stage + rope_offset_) ^ part * kRowBytes / kOctet) + octet * CacheOctet::kBytes;
    uint4 vectors[2];
    if constexpr (kFp8) {
      const auto codes = load_shared<uint4>(stage + key_offset_ + start);
      vectors[0] = widen_codes(codes.x, codes.y);
      vectors[1] = widen_codes(codes.z, codes.w);
      pairs[kLaneWords] = widen_codes(load_shared<uint16_t>(rope));
    } else {
      for (int i = 0; i < 2; ++i)
        vectors[i] = load_shared<uint4>(((stage + key_offset_) ^ i * kChunk) + start);
      pairs[kLaneWords] = load_shared<uint32_t>(rope);
    }
    memcpy(pairs, vectors, sizeof(vectors));
  }

  // In a stage.
  int key_offset_;
  int rope_offset_;
  int latent_offset_;
  uint32_t queries_[2][kParts * kPartWords];
  float scales_[2];
};

}  // namespace quantern
