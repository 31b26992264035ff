include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.18.0
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

function(add_quantern_test name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE quantern GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

# Copies each C++ example of `page` to manual/<its first header's name>.inc.
function(extract_examples page)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
  file(READ ${page} text)
  while(text MATCHES "```cpp\n(#include <quantern/([a-z0-9_]+)[^`]*(`[^`]+)*)```(.*)")
    set(text "${CMAKE_MATCH_4}")
    file(CONFIGURE OUTPUT manual/${CMAKE_MATCH_2}.inc CONTENT "${CMAKE_MATCH_1}" @ONLY)
  endwhile()
endfunction()

extract_examples(${PROJECT_SOURCE_DIR}/docs/building.md)
add_quantern_test(host_tests
  api_test.cpp
  manual_test.cpp
  mla_schedule_test.cpp
  moe_plan_test.cpp
  numerics_test.cpp
  plan_test.cpp
  portable_plan_test.cpp
  row_api_test.cpp
  row_plan_test.cpp
  scaled_api_test.cpp
  weight_only_api_test.cpp)
target_include_directories(host_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

if(90 IN_LIST architectures)
  add_quantern_test(gpu_tests indexed_overlap_test.cu overlap_test.cu row_overlap_test.cu variants_test.cu)
  target_architectures(gpu_tests 90)
  set_tests_properties(gpu_tests PROPERTIES SKIP_REGULAR_EXPRESSION "needs a Hopper GPU")
endif()
