#pragma once

namespace quantern {

/// Whether this build has the GPU kernels, besides the CPU backend.
bool has_gpu_kernels();

}  // namespace quantern
