#include "device/overlap.cuh"
#include "gemm/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kThreads = 256;

struct PackParams {
  Overlap overlap;
  Rows rows;
  uint8_t* packed;
};

/// A CTA copies a row.
__global__ void __launch_bounds__(kThreads) pack_rows(const __grid_constant__ PackParams params) {
  const Rows& rows = params.rows;
  await_weights(params.overlap);
  release_successor(params.overlap);
  await_inputs();
  for (int column = threadIdx.x; column < rows.width; column += kThreads) {
    params.packed[int64_t{blockIdx.x} * rows.width + column] = rows.at<uint8_t>(blockIdx.x, column);
  }
}

}  // namespace

Status launch_pack_rows(const Rows& rows, uint8_t* packed, Device device, const Launch& launch) {
  return launch_kernel<pack_rows>(PackParams{launch.overlap, rows, packed},
                                  {dim3(rows.count), kThreads}, device, launch.stream);
}

}  // namespace quantern
