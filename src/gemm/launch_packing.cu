#include "device/overlap.cuh"
#include "gemm/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

/// A CTA takes the records of one strip, and a thread one word of each.
template <class Task>
__global__ void for_each_word(const __grid_constant__ Task task) {
  await_inputs();
  for (int block = blockIdx.y; block < task.packed.layout.blocks(); block += gridDim.y) {
    task(task.packed.word(blockIdx.x, block, threadIdx.x));
  }
}

}  // namespace

Status launch_word_task(const WordTask& any_task, Device device, CUstream_st* stream) {
  return std::visit(
      [&]<class Task>(const Task& task) {
        const PackedLayout& layout = task.packed.layout;
        const dim3 grid(layout.strips(), std::min(layout.blocks(), kMaxGridY));
        return launch_kernel<for_each_word<Task>>(
            task, {.grid = grid, .threads = dim3(task.packed.record_words()), .shares_sm = false},
            device, stream);
      },
      any_task);
}

}  // namespace quantern
