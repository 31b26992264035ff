// What the checked MLA calls hand to a backend. No problem is empty.
#pragma once

#include "mla/schedule.h"
#include "quantern/launch.h"
#include "quantern/status.h"

namespace quantern {

void attend_on_cpu(const MlaProblem& problem);
void write_on_cpu(const CacheWriteProblem& problem);

Status launch_narrow_mla(const MlaCall& call, Device device, CUstream_st* stream);
Status launch_wide_mla(const MlaCall& call, Device device, CUstream_st* stream);
Status launch_portable_mla(const MlaCall& call, Device device, CUstream_st* stream);
Status launch_mla_merge(const MlaCall& call, Device device, CUstream_st* stream);
Status launch_cache_write(const CacheWriteProblem& problem, Device device, const Launch& launch);

}  // namespace quantern
