include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

function(add_quantern_test name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE quantern GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_quantern_test(host_tests api_test.cpp mla_schedule_test.cpp moe_plan_test.cpp numerics_test.cpp
  plan_test.cpp portable_plan_test.cpp row_api_test.cpp row_plan_test.cpp scaled_api_test.cpp weight_only_api_test.cpp)

if(90 IN_LIST architectures)
  add_quantern_test(gpu_tests indexed_overlap_test.cu overlap_test.cu row_overlap_test.cu variants_test.cu)
  target_architectures(gpu_tests 90)
  set_tests_properties(gpu_tests PROPERTIES SKIP_REGULAR_EXPRESSION "needs a Hopper GPU")
endif()
