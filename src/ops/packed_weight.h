// The checks of weight-only weights, stored and packed.
#pragma once

#include "gemm/packing.h"
#include "runtime/checks.h"

namespace quantern {

Status check_format(const WeightFormat& format);
Status check_packed(const PackedWeight& weight, PackedCodes& packed);

/// Fills in all of `pair` but the packed weight's memory. `names` are those of the codes, the
/// scales and the zero points. A `transposed` weight has its channels last.
Status check_stored(const StoredWeight& stored, const WeightFormat& format,
                    const std::array<const char*, 3>& names, bool transposed, WeightPair& pair);

Status dispatch(const WordTask& task, Device device, CUstream_st* stream);

}  // namespace quantern
