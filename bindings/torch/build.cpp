#include "quantern/build.h"

#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY_FRAGMENT(quantern, m) { m.def("has_gpu_kernels() -> bool"); }

STABLE_TORCH_LIBRARY_IMPL(quantern, CompositeExplicitAutograd, m) {
  m.impl("has_gpu_kernels", TORCH_BOX(&quantern::has_gpu_kernels));
}
