find_python_package(torch torch torch_root)

add_library(quantern_torch MODULE attention.cpp block_fp8.cpp build.cpp chain.cpp mla.cpp moe.cpp
  row_ops.cpp scaled.cpp tensors.cpp weight_only.cpp)
target_include_directories(quantern_torch SYSTEM PRIVATE ${torch_root}/include)
target_compile_definitions(quantern_torch PRIVATE TORCH_TARGET_VERSION=0x020B000000000000)
# Python imports torch first, so its library is found by name and needs no run path.
target_link_libraries(quantern_torch
  PRIVATE quantern ${torch_root}/lib/libtorch_cpu.so ${CMAKE_DL_LIBS})
# Keeps our static CUDA runtime apart from torch's.
target_link_options(quantern_torch PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
install(TARGETS quantern_torch DESTINATION quantern)
