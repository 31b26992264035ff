#pragma once

#include "mla/problem.h"
#include "runtime/checks.h"

namespace quantern {

/// Checks a cache for values of `dtype`, as `cache` and `cache_scale`.
Status check_cache(const MlaCache& given, DType dtype, PagedCache& cache);

}  // namespace quantern
