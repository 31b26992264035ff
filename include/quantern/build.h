#pragma once

namespace quantern {

/// The compute capabilities that this build has kernels for, such as "80, 90". It may be empty.
const char* gpu_architectures();

}  // namespace quantern
