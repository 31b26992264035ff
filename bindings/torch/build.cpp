#include "quantern/build.h"

#include <torch/csrc/stable/library.h>

#include <string>

namespace quantern::binding {
namespace {

std::string architectures_op() { return gpu_architectures(); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(quantern, m) { m.def("gpu_architectures() -> str"); }

STABLE_TORCH_LIBRARY_IMPL(quantern, CompositeExplicitAutograd, m) {
  m.impl("gpu_architectures", TORCH_BOX(&architectures_op));
}

}  // namespace quantern::binding
