// A stream, and a neighbour on it that misuses programmatic dependent launch.
#pragma once

#include "gpu_fixture.cuh"

namespace quantern {

/// Releases its successor at once, never waits for its predecessor, and copies only after a delay.
static __global__ void reckless_copy(void* target, const void* source, size_t bytes,
                                     int delay_cycles) {
  cudaTriggerProgrammaticLaunchCompletion();
  for (const long long start = clock64(); clock64() - start < delay_cycles;) {
  }
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < bytes / 4;
       i += gridDim.x * blockDim.x) {
    static_cast<int*>(target)[i] = static_cast<const volatile int*>(source)[i];
  }
}

/// The parameter is the number of tokens, which selects the kernels.
class RaceTest : public GpuTest, public testing::WithParamInterface<int> {
 protected:
  static constexpr int kLongDelay = 1 << 20;

  void SetUp() override {
    GpuTest::SetUp();
    if (!IsSkipped()) ASSERT_EQ(cudaStreamCreate(&stream_), cudaSuccess);
  }
  void TearDown() override {
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  void copy(void* target, const void* source, size_t bytes, int delay_cycles) const {
    cudaLaunchAttribute attributes[] = {
        {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
         .val = {.programmaticStreamSerializationAllowed = 1}},
        {.id = cudaLaunchAttributePreferredSharedMemoryCarveout,
         .val = {.sharedMemCarveout = cudaSharedmemCarveoutMaxShared}}};
    const cudaLaunchConfig_t config{8, 256, 0, stream_, attributes, 2};
    ASSERT_EQ(cudaLaunchKernelEx(&config, reckless_copy, target, source, bytes, delay_cycles),
              cudaSuccess);
  }

  /// Poisons `operand`, and queues a slow kernel that restores it from `scratch`.
  template <class T>
  void write_late(const GpuMatrix<T>& operand, const GpuMatrix<float>& scratch) const {
    cudaMemcpy(scratch.data(), operand.data(), operand.bytes(), cudaMemcpyDeviceToDevice);
    operand.poison();
    copy(operand.data(), scratch.data(), operand.bytes(), kLongDelay);
  }

  cudaStream_t stream_ = nullptr;
};

}  // namespace quantern
