// What all GEMM calls share.
#pragma once

#include <cstdint>
#include <functional>

#include "quantern/launch.h"
#include "quantern/status.h"

namespace quantern {

struct GemmOptions {
  /// A token's bits then depend neither on the number of tokens nor on the other tokens.
  bool batch_invariant = false;
  Launch launch;
};

/// Scratch memory for one call, on the device of its tensors and aligned to 16 bytes.
struct Workspace {
  void* data = nullptr;
  int64_t bytes = 0;
};

/// A call that takes one of these asks it for its workspace: after the checks, and only if it needs
/// one.
using WorkspaceAllocator = std::function<Workspace(int64_t bytes)>;

template <class Call>
concept TakesWorkspace =
    requires(const Call& call, int64_t& bytes) { workspace_size(call, bytes); };

/// `workspace` holds at least the call's `workspace_size`.
template <TakesWorkspace Call>
Status run(const Call& call, Workspace workspace = {}) {
  return run(call, WorkspaceAllocator([=](int64_t) { return workspace; }));
}

}  // namespace quantern
