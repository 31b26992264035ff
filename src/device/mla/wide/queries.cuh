// Brings a score warp's 16 rows of queries into shared memory, in the format of the tokens there.
#pragma once

#include "device/gemm/mma.cuh"
#include "device/mla/wide/stage.cuh"
#include "device/quantize.cuh"

namespace quantern {

/// The four lanes that hold a row's scores also load it.
template <class T, class Loader>
class QueryLoader {
 public:
  __device__ QueryLoader(const typename Loader::Stages& stage, int warp)
      : stage_(stage), warp_(warp) {}

  /// Waits for the inputs. Missing rows are zeros, which draw the least power.
  __device__ void load(const MlaProblem& problem) const {
    const StageControl& control = stage_.control();
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const bool exists = fragment_row(half) < control.rows.count;
      const int row = control.rows.first + (exists ? fragment_row(half) : 0);
      const auto start = [&](const Queries& part) {
        return problem.query(part, control.sequence, row) + lane_index() % kRowLanes * kVector;
      };
      const uint16_t* const latent = start(problem.q_nope);
      const uint16_t* const rope = start(problem.q_pe);
      await_inputs();
      for_each_chunk(half, [&](SharedAddress place, int part, int column) {
        copy_chunk(place,
                   reinterpret_cast<const uint8_t*>(
                       (part == kRopePart ? rope : latent + part * kPartWidth) + column),
                   exists);
      });
    }
    cute::cp_async_fence();
  }

  /// Once the lane's copies have landed. Returns the scale of its `half` row.
  __device__ float convert(int half) const {
    if constexpr (std::is_same_v<T, typename Loader::Value>) return 1;
    const auto vector_at = [](SharedAddress place) {
      return reinterpret_bits<Vector<T>>(load_shared<uint4>(place));
    };
    uint32_t peak = 0;
    for_each_chunk(half, [&](SharedAddress place, int, int) {
      const Vector<T> vector = vector_at(place);
      peak = max(peak, peak_of<1>(&vector));
    });
    const HalfRange range(__uint_as_float(max_over_lanes(peak, kRowLanes)));
    for_each_chunk(half, [&](SharedAddress place, int, int) {
      const Floats values = widen(vector_at(place));
      *shared_at<uint4>(place) = reinterpret_bits<uint4>(
          make_vector<__half>([&](int i) { return values.at[i] * range.into; }));
    });
    return range.back;
  }

 private:
  /// Calls `visit(place, part, column)` for the lane's chunks of a row.
  template <class Visit>
  __device__ void for_each_chunk(int half, Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < kBlock / kChunk; first += kRowLanes) {
      const int offset = (2 * warp_ + half) * WideOctet::kPartBytes +
                         WideOctet::place(first + lane_index() % kRowLanes);
#pragma unroll
      for (int part = 0; part < kEntryParts; ++part)
        visit(stage_.query_part(part) + offset, part, first * kVector);
    }
  }

  const typename Loader::Stages& stage_;
  int warp_;
};

}  // namespace quantern
