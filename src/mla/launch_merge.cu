#include "device/mla/merge.cuh"
#include "mla/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

template <class Merge>
Status launch_with(const MlaCall& call, Device device, CUstream_st* stream) {
  return launch_kernel<mla_merge<Merge>>(call, {call.plan.ctas(), Merge::kThreads}, device, stream);
}

}  // namespace

Status launch_mla_merge(const MlaCall& call, Device device, CUstream_st* stream) {
  return with_16bit_element(call.problem.dtype, [&]<class T>() {
    const MlaTile tile = call.plan.tile;
    const auto launch = tile == kNarrowTile ? launch_with<Merger<T, kNarrowTile>>
                        : tile == kWideTile ? launch_with<Merger<T, kWideTile>>
                        : tile.rows == 32   ? launch_with<Merger<T, portable_tile(32)>>
                                            : launch_with<Merger<T, portable_tile(64)>>;
    return launch(call, device, stream);
  });
}

}  // namespace quantern
