cmake_minimum_required(VERSION 4.4)
project(quantern VERSION 0.1.0 LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} is GCC ${CMAKE_CXX_COMPILER_VERSION}, expected 16 or "
    "later. Set CXX to choose another")
endif()

include(CheckLanguage)
check_language(CUDA)
find_program(nvcc_on_path nvcc NO_CACHE NO_CMAKE_SYSTEM_PATH)
if(CMAKE_CUDA_COMPILER OR nvcc_on_path)
  set(found_nvcc ON)
else()
  set(found_nvcc OFF)
endif()
option(QUANTERN_CUDA "Build the GPU kernels" ${found_nvcc})
set(QUANTERN_ARCHITECTURES native CACHE STRING "native, release, or a list such as 80,90")
option(QUANTERN_TORCH "Build the torch binding" ${SKBUILD})
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(installs ON)
endif()
option(QUANTERN_INSTALL "Install the C++ library as a CMake package" ${installs})
option(QUANTERN_TESTS "Build the C++ tests" OFF)
option(QUANTERN_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CUDA_STANDARD 20) # The newest in nvcc 13.0, and so that of the headers it reads.
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_SKIP_RPATH ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${QUANTERN_WERROR})
# Without contraction the CPU backend gives the same bits on every processor.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")

include(cmake/Architectures.cmake)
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
  src/portable/plan.cpp
  src/portable/problem.cpp
  src/rowwise/cpu.cpp
  src/rowwise/dispatch.cpp
  src/rowwise/plan.cpp
  src/runtime/architecture.cpp
  src/runtime/checks.cpp
  src/runtime/rows.cpp)
add_library(quantern::quantern ALIAS quantern)
target_include_directories(quantern
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_compile_features(quantern PUBLIC cxx_std_20)
target_link_libraries(quantern PRIVATE OpenMP::OpenMP_CXX)

if(QUANTERN_CUDA)
  if(nvcc_on_path AND NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE) # So that the next run looks again.
    message(FATAL_ERROR "nvcc cannot compile a test program. If its host compiler is too new for "
      "it, set CUDAHOSTCXX to an older GCC. -DQUANTERN_CUDA=OFF builds without it")
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit 13.0 REQUIRED)
  find_python_package(cutlass_library "nvidia-cutlass" cutlass_root)
  resolve_architectures(architectures)
  message(STATUS "Quantern: building kernels for ${architectures}")
  target_compile_definitions(quantern PRIVATE QUANTERN_WITH_CUDA)
  target_sources(quantern PRIVATE src/runtime/tensor_map.cpp)
  target_link_libraries(quantern PRIVATE CUDA::cudart_static)

  function(add_kernels name)
    cmake_parse_arguments(PARSE_ARGV 1 kernels "MAY_SPILL" "" "FOR;SOURCES")
    add_library(${name} OBJECT ${kernels_SOURCES})
    target_architectures(${name} ${kernels_FOR})
    target_include_directories(${name} PRIVATE include src)
    target_include_directories(${name} SYSTEM PRIVATE ${cutlass_root}/source/include)
    target_compile_definitions(${name} PRIVATE CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
    # Only Hopper's code is tuned to its registers.
    if(kernels_FOR STREQUAL "90" AND NOT kernels_MAY_SPILL)
      target_compile_options(${name} PRIVATE -Xptxas=--warn-on-spills)
    endif()
    target_sources(quantern PRIVATE $<TARGET_OBJECTS:${name}>)
  endfunction()

  add_kernels(quantern_kernels FOR ${architectures} SOURCES
    src/attention/launch.cu
    src/gemm/launch_gather.cu
    src/gemm/launch_packing.cu
    src/mla/launch_merge.cu
    src/mla/launch_write.cu
    src/moe/launch_combine.cu
    src/moe/launch_sort.cu
    src/moe/launch_top_k.cu
    src/portable/launch_sum.cu
    src/rowwise/launch_bf16.cu
    src/rowwise/launch_dequantize.cu
    src/rowwise/launch_fp16.cu
    src/rowwise/launch_fp32.cu
    src/rowwise/launch_scales.cu
    src/runtime/device.cu)
  # Their widest tiles spill a few words.
  add_kernels(quantern_portable_kernels MAY_SPILL FOR ${architectures} SOURCES
    src/mla/launch_portable.cu
    src/portable/launch_direct.cu
    src/portable/launch_packed.cu)
  if(90 IN_LIST architectures)
    target_compile_definitions(quantern PRIVATE QUANTERN_WITH_HOPPER)
    add_kernels(quantern_hopper_kernels FOR 90 SOURCES
      src/gemm/launch_awq_decode.cu
      src/gemm/launch_awq_prefill.cu
      src/gemm/launch_block_decode.cu
      src/gemm/launch_block_prefill.cu
      src/gemm/launch_packed_decode.cu
      src/gemm/launch_packed_prefill.cu
      src/gemm/launch_scaled_decode.cu
      src/gemm/launch_scaled_prefill.cu
      src/mla/launch_narrow.cu
      src/mla/launch_wide.cu
      src/moe/launch_fp8.cu
      src/moe/launch_packed.cu
      src/moe/launch_prefill.cu)
  endif()
else()
  message(STATUS "Quantern: building the CPU backend only")
endif()
list(JOIN architectures ", " architecture_text)
set_source_files_properties(src/runtime/architecture.cpp PROPERTIES
  COMPILE_DEFINITIONS "QUANTERN_ARCHITECTURES=\"${architecture_text}\"")

if(QUANTERN_INSTALL)
  include(cmake/Install.cmake)
endif()
if(QUANTERN_TORCH)
  add_subdirectory(bindings/torch)
endif()
if(QUANTERN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
