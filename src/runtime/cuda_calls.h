// Calling the CUDA runtime and driver from host code.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "runtime/checks.h"

namespace quantern {

inline Status cuda_status(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return {};
  return failure(StatusCode::kCudaError, action, " failed: ", cudaGetErrorString(error));
}

/// Looked up at run time, so that the library loads on machines with no driver. Null if absent.
template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kFirstDriverWithTma = 12000;
  void* address = nullptr;
  cudaGetDriverEntryPointByVersion(name, &address, kFirstDriverWithTma, cudaEnableDefault);
  return reinterpret_cast<Function*>(address);
}

}  // namespace quantern
