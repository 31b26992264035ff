#include "ops/mla_cache.h"

#include <array>
#include <bit>

#include "mla/backends.h"
#include "runtime/device.h"

namespace quantern {

Status check_cache(const MlaCache& given, DType dtype, PagedCache& cache) {
  const TensorView& view = given.pages;
  const Argument pages{"cache", &view};
  QUANTERN_TRY(pages.check({dtype, DType::kFloat8E4M3}));
  QUANTERN_TRY(pages.check_rank(3));
  const auto page_size = static_cast<unsigned>(view.shape[1]);
  if (!std::has_single_bit(page_size) || page_size > kMaxPageSize) {
    return invalid_argument("cache has pages of ", page_size,
                            " tokens, expected a power of two up to ", kMaxPageSize);
  }
  QUANTERN_TRY(pages.check_rows_like(view, kEntryWidth));
  QUANTERN_TRY(pages.check_layout(rows_of(view).dense_for(view.device),
                                  "entries must be dense, and 16-byte aligned on a GPU"));
  const bool fp8 = view.dtype == DType::kFloat8E4M3;
  if (fp8 != given.scale.has_value()) {
    return invalid_argument("cache_scale is ",
                            fp8 ? "missing, expected one" : "given, expected none",
                            " for a cache of ", name_of(view.dtype));
  }
  const auto stride_bytes = [&](int dim) {
    return (view.shape[dim] > 1 ? view.strides[dim] : kEntryWidth) * size_in_bytes(view.dtype);
  };
  cache = {.data = static_cast<uint8_t*>(view.data),
           .page_bytes = stride_bytes(0),
           .entry_bytes = stride_bytes(1),
           .pages = static_cast<int>(view.shape[0]),
           .page_shift = std::countr_zero(page_size)};
  if (given.scale) {
    const Argument scale{"cache_scale", &*given.scale};
    QUANTERN_TRY(scale.check({DType::kFloat32}));
    QUANTERN_TRY(scale.check_shape({1}));
    cache.scale = static_cast<const float*>(given.scale->data);
  }
  return {};
}

Status run(const MlaCacheWrite& call) {
  const Argument latent{"latent", &call.latent};
  const Argument rope{"rope", &call.rope};
  const Argument slots{"slots", &call.slots};
  QUANTERN_TRY(latent.check({DType::kBFloat16, DType::kFloat16}));
  const int64_t tokens = call.latent.shape[0];
  QUANTERN_TRY(latent.check_shape({tokens, kLatentWidth}));
  QUANTERN_TRY(rope.check({call.latent.dtype}));
  QUANTERN_TRY(rope.check_shape({tokens, kRopeWidth}));
  QUANTERN_TRY(slots.check({DType::kInt32, DType::kInt64}));
  QUANTERN_TRY(slots.check_shape({tokens}));
  CacheWriteProblem problem{rows_of(call.latent), rows_of(call.rope),
                            rows_of(call.slots).indices()};
  QUANTERN_TRY(check_cache(call.cache, call.latent.dtype, problem.cache));
  QUANTERN_TRY(check_placement(
      std::array{latent, rope, slots, optional_argument("cache_scale", call.cache.scale)},
      std::array{Argument{"cache", &call.cache.pages}}));
  if (tokens == 0) return {};
  if constexpr (kBuiltWithCuda) {
    if (call.latent.device.is_cuda())
      return launch_cache_write(problem, call.latent.device, call.launch);
  }
  write_on_cpu(problem);
  return {};
}

}  // namespace quantern
