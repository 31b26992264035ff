cmake_minimum_required(VERSION 3.26) # For C++20 in CUDA.
project(quantern LANGUAGES CXX)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(found_nvcc ON)
else()
  set(found_nvcc OFF)
endif()
option(QUANTERN_CUDA "Build the Hopper kernels" ${found_nvcc})
option(QUANTERN_TORCH "Build the torch binding" ${SKBUILD})
option(QUANTERN_TESTS "Build the C++ tests" OFF)
option(QUANTERN_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_ARCHITECTURES OFF) # Given below: older CMake does not know sm_90a.
set(CMAKE_SKIP_RPATH ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${QUANTERN_WERROR})
# Without contraction the CPU backend gives the same bits on every processor.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")

include(cmake/PythonPackage.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(quantern STATIC
  src/attention/cpu.cpp
  src/gemm/cost.cpp
  src/gemm/cpu.cpp
  src/gemm/plan.cpp
  src/gemm/plan_direct.cpp
  src/gemm/plan_weight_only.cpp
  src/mla/cpu.cpp
  src/mla/schedule.cpp
  src/moe/cpu.cpp
  src/moe/plan.cpp
  src/ops/attention_step.cpp
  src/ops/block_fp8.cpp
  src/ops/expert_job.cpp
  src/ops/gemm_call.cpp
  src/ops/grouped_gemm.cpp
  src/ops/mla_cache.cpp
  src/ops/mla_decode.cpp
  src/ops/moe.cpp
  src/ops/packed_weight.cpp
  src/ops/quantize.cpp
  src/ops/quantized_tensor.cpp
  src/ops/row_op.cpp
  src/ops/scaled.cpp
  src/ops/top_k.cpp
  src/ops/weight_only.cpp
  src/rowwise/cpu.cpp
  src/rowwise/dispatch.cpp
  src/rowwise/plan.cpp
  src/runtime/architecture.cpp
  src/runtime/checks.cpp
  src/runtime/rows.cpp)
add_library(quantern::quantern ALIAS quantern)
target_include_directories(quantern PUBLIC include PRIVATE src)
target_compile_features(quantern PUBLIC cxx_std_20)
target_link_libraries(quantern PRIVATE OpenMP::OpenMP_CXX)

if(QUANTERN_CUDA)
  enable_language(CUDA)
  find_package(CUDAToolkit 13.0 REQUIRED)
  find_python_package(cutlass_library "nvidia-cutlass" cutlass_root)
  target_sources(quantern PRIVATE
    src/attention/launch.cu
    src/gemm/launch_awq.cu
    src/gemm/launch_block_decode.cu
    src/gemm/launch_block_prefill.cu
    src/gemm/launch_gather.cu
    src/gemm/launch_packed_decode.cu
    src/gemm/launch_packed_prefill.cu
    src/gemm/launch_packing.cu
    src/gemm/launch_scaled_decode.cu
    src/gemm/launch_scaled_prefill.cu
    src/mla/launch_merge.cu
    src/mla/launch_narrow.cu
    src/mla/launch_wide.cu
    src/mla/launch_write.cu
    src/moe/launch_combine.cu
    src/moe/launch_fp8.cu
    src/moe/launch_packed.cu
    src/moe/launch_prefill.cu
    src/moe/launch_sort.cu
    src/moe/launch_top_k.cu
    src/rowwise/launch_bf16.cu
    src/rowwise/launch_dequantize.cu
    src/rowwise/launch_fp16.cu
    src/rowwise/launch_fp32.cu
    src/rowwise/launch_scales.cu
    src/runtime/device.cu
    src/runtime/tensor_map.cpp)
  target_include_directories(quantern SYSTEM PRIVATE ${cutlass_root}/source/include)
  target_compile_definitions(quantern
    PRIVATE QUANTERN_WITH_CUDA CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
  set(QUANTERN_CUDA_FLAGS
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>")
  target_compile_options(quantern PRIVATE ${QUANTERN_CUDA_FLAGS})
  target_link_libraries(quantern PRIVATE CUDA::cudart_static)
else()
  message(STATUS "Quantern: building the CPU backend only")
endif()

if(QUANTERN_TORCH)
  add_subdirectory(bindings/torch)
endif()
if(QUANTERN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
