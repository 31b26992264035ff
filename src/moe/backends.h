// What the checked expert calls hand to a backend. No problem is empty.
#pragma once

#include "moe/plan.h"
#include "moe/top_k.h"
#include "quantern/launch.h"
#include "quantern/status.h"

namespace quantern {

void top_k_on_cpu(const TopKProblem& problem);
void gemm_on_cpu(const ExpertGemm& gemm);
void combine_on_cpu(const Routing& routing, const Combination& combination);

Status launch_top_k(const TopKProblem& problem, Device device, const Launch& launch);
Status launch_sort(const Routing& routing, int tile_tokens, const TileTable& table, Device device,
                   const Launch& launch);

// For these, Overlap's promise about weights covers the routing, its weights and the table too.
Status launch_combine(const Routing& routing, const Combination& combination, Device device,
                      const Launch& launch);
Status launch_fp8_experts(const ExpertGemm& gemm, const SwappedTiling& tiling, Device device,
                          const Launch& launch);
Status launch_packed_experts(const ExpertGemm& gemm, const SwappedTiling& tiling, Device device,
                             const Launch& launch);
Status launch_expert_prefill(const ExpertGemm& gemm, Device device, const Launch& launch);

}  // namespace quantern
