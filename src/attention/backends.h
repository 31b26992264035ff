// What the checked attention step hands to a backend. No problem is empty.
#pragma once

#include "attention/problem.h"
#include "quantern/gemm.h"
#include "quantern/status.h"

namespace quantern {

void attend_on_cpu(const AttentionProblem& problem);
Status launch_attention(const AttentionProblem& problem, Device device, const GemmOptions& options);

}  // namespace quantern
