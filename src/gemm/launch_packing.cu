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

constexpr int kAwqStrips = 32;  ///< Of a CTA.
constexpr int kRecordThreads = 8;

/// Packs the words of a whole record that hold two of every 8 columns, in half of its block.
__device__ void transpose_awq(const PackWord& task, PackedWord first) {
  constexpr PackedLayout kLayout{};
  const int first_column = first.first_column + kLayout.cell(first.index, 0).column;
  uint32_t stored[kBlock / 2][2];  // Only the thread's own columns take registers.
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    if (i / 2 % 8 >= 2) continue;
    stored[i / 2][i % 2] = task.codes.rows.matrix<const uint32_t>()(first.first_channel / 8 + i % 2,
                                                                    first_column + i / 2);
  }
#pragma unroll
  for (int index = 0; index < 4 * kWarpSize; index += 16) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * 8; ++i) {
      const auto [channel, column] = kLayout.cell(index + i / 8, i % 8);
      const uint32_t code = stored[column][channel / 8] >> 4 * awq_slot(channel % 8) & 0xF;
      words[i / 8] |= code << 4 * (i % 8);
    }
    *reinterpret_cast<uint4*>(task.packed.bytes + first.offset + 4 * index) = {words[0], words[1],
                                                                               words[2], words[3]};
  }
}

/// Without a kernel for AWQ's own layout, `awq_linear` packs in every call. So this reads each
/// stored word once, rather than for each code.
__global__ void __launch_bounds__(kAwqStrips* kRecordThreads)
    pack_awq(const __grid_constant__ PackWord task) {
  const PackedLayout& layout = task.packed.layout;
  const int strip = blockIdx.x * kAwqStrips + threadIdx.y;
  await_inputs();
  if (strip >= layout.strips()) return;
  for (int block = blockIdx.y; block < layout.blocks(); block += gridDim.y) {
    const auto word = [&](int index) { return task.packed.word(strip, block, index); };
    if ((strip + 1) * kStripChannels > layout.channels || (block + 1) * kBlock > layout.width) {
#pragma unroll 1
      for (int i = threadIdx.x; i < task.packed.record_words(); i += kRecordThreads) task(word(i));
      continue;
    }
    transpose_awq(task, word(threadIdx.x / 4 * 4 * kWarpSize + threadIdx.x % 4 * 4));
#pragma unroll 1
    for (int i = threadIdx.x; i < layout.groups * kStripChannels; i += kRecordThreads)
      task.pack_group(word(i));
  }
}

bool is_plain_awq(const PackWord& task) {
  return task.codes.packing == Packing::kAwq && task.codes.offset == 0 &&
         task.packed.layout.code == WeightCode::kInt4 && task.packed.order == nullptr;
}

}  // namespace

Status launch_word_task(const WordTask& any_task, Device device, CUstream_st* stream) {
  if (const auto* task = std::get_if<PackWord>(&any_task); task != nullptr && is_plain_awq(*task)) {
    const PackedLayout& layout = task->packed.layout;
    const dim3 grid(ceil_div(layout.strips(), kAwqStrips), std::min(layout.blocks(), kMaxGridY));
    return launch_kernel<pack_awq>(
        *task, {.grid = grid, .threads = dim3(kRecordThreads, kAwqStrips), .shares_sm = false},
        device, stream);
  }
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
