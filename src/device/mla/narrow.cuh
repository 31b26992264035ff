// The MLA kernel for up to 16 rows, which are exactly those of mma.sync.
//
// Warps, in order:
//   eight math warps  each takes 64 latent columns, as keys and as values, and 8 rotated ones
//   four loaders      each fills one octet of every stage; ring.cuh gives the barrier protocol
// A tile's partial scores meet in shared memory, where each thread then weighs two. The math warps
// wait for the previous kernel before they load their queries.
#pragma once

#include "device/gemm/window.cuh"
#include "device/mla/narrow_operands.cuh"

namespace quantern {

inline constexpr int kNarrowMathWarps = kLatentWidth / kPartWidth;
inline constexpr int kNarrowThreads = (kNarrowMathWarps + kNarrowOctets) * kWarpSize;

/// Math warp w weighs rows w and w + 8. Its lanes have [octet][pair of tokens][which of the rows].
struct alignas(16) NarrowExchange {
  /// From each warp to each, padded to spread over the banks. A warp's outputs leave through its
  /// own.
  float2 scores[kNarrowMathWarps][kNarrowMathWarps][kWarpSize + 8];
  uint32_t weights[kNarrowOctets / 2][kWarpSize][4];  ///< As mma takes them.
  RowEnd ends[kOctet][2];
  float factors[kOctet][2];
};

/// What precedes the stages in shared memory.
struct alignas(kSwizzleBytes) NarrowHead {
  NarrowExchange exchanges[2];  ///< Tiles alternate.
  uint64_t barriers[32];
};

template <class T, bool kFp8>
class NarrowKernel {
 public:
  using Operands = NarrowOperands<T, kFp8>;
  using CacheOctet = typename Operands::CacheOctet;
  static constexpr int kStageBytes = kNarrowOctets * CacheOctet::kBytes;

  /// A chained call fills them all while its predecessor merges.
  static constexpr int kStages = kFp8 ? 10 : 5;
  static constexpr int kWindow = kFp8 ? 3 : 2;
  static constexpr int kSharedBytes = sizeof(NarrowHead) + kStages * kStageBytes;

  __device__ explicit NarrowKernel(const DecodeParams& params)
      : params_(params),
        ring_({kStages, sizeof(NarrowHead), kStageBytes, offsetof(NarrowHead, barriers)}) {}

  __device__ void run() {
    const bool loads = warp_ >= kNarrowMathWarps;
    // The loaders join the barrier that publishes the ring's only once they have work for it.
    if (!loads) {
      if (params_.has_map && threadIdx.x == 0) cute::prefetch_tma_descriptor(&params_.map);
      ring_.initialize(kNarrowOctets, kNarrowMathWarps, warp_, kNarrowMathWarps);
      NamedBarrier::arrive(kNarrowThreads, 1);
      sync();
    }
    await_weights(params_.overlap);
    release_successor(params_.overlap);
    Pieces<kNarrowTile> pieces(params_);
    if (loads) {
      NamedBarrier::sync(kNarrowThreads, 1);
      load(pieces);
    } else {
#pragma unroll 1
      while (pieces.next()) attend(pieces);
    }
    await_inputs();
  }

 private:
  using NamedBarrier = cutlass::arch::NamedBarrier;
  using Scores = typename Operands::Scores;
  using Totals = typename Operands::Totals;
  static constexpr int kTokens = kNarrowTile.tokens;
  using Softmax = RunningSoftmax<2, kWarpSize>;

  __device__ NarrowExchange& exchange(int later = 0) const {
    return shared_at<NarrowHead>(shared_address(0))->exchanges[turn_ ^ later];
  }
  __device__ static void sync() { NamedBarrier::sync(kNarrowMathWarps * kWarpSize, 0); }
  __device__ static int row_of(int half) { return half * kOctet + lane_index() / 4; }

  __device__ void load(Pieces<kNarrowTile>& pieces) {
    const int octet = warp_ - kNarrowMathWarps;
    LoadWindow window(ring_, kWindow);
#pragma unroll 1
    while (pieces.next()) {
      const Piece& piece = pieces.piece();
      CacheOctet next(params_, piece, pieces.first_token() + octet * kOctet);
#pragma unroll 1
      for (int token = pieces.first_token(); token < pieces.end_token();
           token += kTokens, ring_.advance()) {
        await_tokens(params_.problem, piece, token + kTokens);
        window.wait_for_room();
        ring_.wait_empty();
        next.load(piece, ring_.codes() + octet * CacheOctet::kBytes, ring_.full_barrier());
        arrive_as_warp(ring_.full_barrier());
        next = CacheOctet(params_, piece, token + kTokens + octet * kOctet);
      }
    }
    cute::cp_async_wait<0>();
  }

  __device__ void attend(const Pieces<kNarrowTile>& pieces) {
    const MlaProblem& problem = params_.problem;
    const PieceRows rows = pieces.rows();
    Operands operands(problem, pieces.piece().sequence, rows, warp_);
    const float value_scale = cache_scale(problem);
    const float scale = score_scale(problem) * value_scale;
    // The thread's own two scores of a tile are hidden from this token on.
    const int limit = pinned(pieces.piece().length.tokens -
                             problem.hidden_from(rows.first + warp_ + lane_index() % 2 * kOctet) -
                             (lane_index() & -2));
    Softmax softmax;
    Totals totals{};
    ring_.wait_full();
    share(operands.score(ring_.codes()));
    sync();
    // Each turn scores the next tile and weighs this one, with one barrier for both.
#pragma unroll 1
    for (int token = pieces.first_token(); token < pieces.end_token(); token += kTokens) {
      turn_ ^= 1;
      const Ring stage = ring_;
      ring_.advance();
      const float2 scores = gather_scores();
      const bool is_last = token + kTokens == pieces.end_token();
      if (!is_last) {
        ring_.wait_full();
        share(operands.score(ring_.codes()));
      }
      const typename Operands::Latents latents = operands.load_latents(stage.codes());
      weigh(softmax, scores, scale, limit - token);
      if (is_last) {
        const RowEnd end = softmax.finish(value_scale);
        if (lane_index() < 2) exchange().ends[warp_][lane_index()] = end;
      }
      arrive_as_warp(stage.empty_barrier());
      sync();
      add_tile(totals, latents);
    }
    write(totals, PieceOutput<T>(params_, rows));
  }

  __device__ void share(Scores scores) const {
#pragma unroll
    for (int octet = 0; octet < kNarrowOctets; ++octet) {
      const float* const values = &scores.at(octet, 0, 0);
      *reinterpret_cast<float4*>(
          &exchange(1).scores[warp_][lane_index() / 4][octet * kOctet + lane_index() % 4 * 2]) = {
          values[0], values[1], values[2], values[3]};
    }
  }

  __device__ float2 gather_scores() const {
    float2 parts[kNarrowMathWarps];
#pragma unroll
    for (int warp = 0; warp < kNarrowMathWarps; ++warp)
      parts[warp] = exchange().scores[warp][warp_][lane_index()];
#pragma unroll
    for (int i = kNarrowMathWarps - 1; i > 0; --i) {
      float2& sum = parts[i & (i - 1)];
      sum = {sum.x + parts[i].x, sum.y + parts[i].y};
    }
    return parts[0];
  }

  __device__ void weigh(Softmax& softmax, float2 products, float scale, int visible) const {
    const int lane = lane_index();
    float scores[] = {fmaf(products.x, scale, visible > 0 ? 0 : -kHiding),
                      fmaf(products.y, scale, visible > 1 ? 0 : -kHiding)};
    const float factor = softmax.template absorb<2>([&](int i) -> float& { return scores[i]; });
    exchange().weights[lane / 16][warp_ * 4 + lane / 2 % 4][lane / kOctet % 2 * 2 + lane % 2] =
        narrow_pair(scores[0], scores[1], kDTypeOf<typename Operands::Value>);
    if (lane < 2) exchange().factors[warp_][lane] = factor;
  }

  __device__ void add_tile(Totals& totals, const typename Operands::Latents& latents) const {
    const auto factors = *reinterpret_cast<const float2*>(exchange().factors[lane_index() / 4]);
    uint4 weights[2];
    for (int step = 0; step < 2; ++step)
      weights[step] = *reinterpret_cast<const uint4*>(&exchange().weights[step][lane_index()]);
#pragma unroll
    for (int i = 0; i < kPartWidth / 2; ++i)
      totals.values[i] *= i / 2 % 2 == 0 ? factors.x : factors.y;
    Operands::add(totals, weights, latents);
  }

  __device__ void write(Totals& totals, const PieceOutput<T>& output) const {
    auto* const staging =
        reinterpret_cast<uint32_t(*)[kPartWidth / 2 + 4]>(exchange().scores[warp_]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = output.template end_row<2 * Totals::kOctets, 1>(
          row_of(half), exchange().ends[lane_index() / 4][half], warp_,
          [&](int i) { return totals.at(i / 2, half, i % 2); });
#pragma unroll
      for (int i = 0; i < Totals::kOctets; ++i) {
        const auto [place, values] = Operands::output_pair(totals, half, i);
        staging[row_of(half)][place] =
            narrow_pair(values.x * factor, values.y * factor, output.dtype());
      }
    }
    __syncwarp();
    constexpr int kLanes = kPartWidth / kVector;
    constexpr int kRowsAtOnce = kWarpSize / kLanes;
    const int row = lane_index() / kLanes;
    output.template store<kNarrowTile.rows / kRowsAtOnce, kRowsAtOnce>(
        row, warp_ * kPartWidth + lane_index() % kLanes * kVector, [&](int i) {
          return __cvta_generic_to_shared(
              &staging[row + i * kRowsAtOnce][lane_index() % kLanes * 4]);
        });
    __syncwarp();
  }

  const DecodeParams& params_;
  Ring ring_;
  int warp_ = warp_index();
  int turn_ = 0;
};

/// The registers leave room for the merging kernel.
template <class T, bool kFp8>
__global__ void __maxnreg__(128) mla_narrow(const __grid_constant__ DecodeParams params) {
  NarrowKernel<T, kFp8>(params).run();
}

}  // namespace quantern
