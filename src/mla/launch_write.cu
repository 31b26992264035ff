#include "device/overlap.cuh"
#include "device/quantize.cuh"
#include "mla/backends.h"
#include "runtime/launch.cuh"

namespace quantern {
namespace {

constexpr int kEntryThreads = kEntryWidth / kVector;
constexpr int kCtaTokens = 4;

/// A thread moves one vector.
template <class T>
__global__ void __launch_bounds__(kEntryThreads* kCtaTokens)
    write_entries(const __grid_constant__ std::pair<Overlap, CacheWriteProblem> params) {
  const auto& [overlap, problem] = params;
  const int token = blockIdx.x * kCtaTokens + threadIdx.y;
  const int column = threadIdx.x * kVector;
  await_inputs();
  release_successor(overlap);
  if (token >= problem.latent.count) return;
  const RowAccess<T, RowLayout::kAny> source(column < kLatentWidth ? problem.latent : problem.rope,
                                             token, column % kLatentWidth);
  const Vector<T> values = source.load(0, kVector);
  const float scale = problem.cache.fp8() ? *problem.cache.scale : 1;
  uint8_t* const entry = problem.entry_of(token);
  if (entry == nullptr) return;
  if (!problem.cache.fp8())
    return RowAccess<T, RowLayout::kAligned>(reinterpret_cast<uint16_t*>(entry), 1, column)
        .store(0, kVector, values);
  const Codes codes = encode_given(values, true, scale);
  RowAccess<uint8_t, RowLayout::kAligned>(entry, 1, column).store(0, kVector, codes);
}

}  // namespace

Status launch_cache_write(const CacheWriteProblem& problem, Device device, const Launch& launch) {
  const LaunchShape shape{ceil_div(problem.latent.count, kCtaTokens),
                          dim3(kEntryThreads, kCtaTokens)};
  return with_16bit_element(problem.latent.dtype, [&]<class T>() {
    return launch_kernel<write_entries<T>>(std::pair(launch.overlap, problem), shape, device,
                                           launch.stream);
  });
}

}  // namespace quantern
