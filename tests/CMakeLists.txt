find_package(GTest 1.11 REQUIRED)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support})
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
# In an object of its own, so that a suite can bring another main().
set_source_files_properties(support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(test_support PUBLIC farblock_os GTest::gtest)
target_precompile_headers(test_support PRIVATE <gtest/gtest.h> <fmt/format.h> <tl/expected.hpp>
  <chrono> <filesystem> <functional> <future> <random> <span> <thread>)
# Test code builds several times faster unoptimised; what it tests keeps its own options.
add_compile_options(-O0)
target_compile_options(test_support PRIVATE -O0)

# All that the tsan preset builds.
add_custom_target(threaded_suites)

# farblock_test(NAME [USES target...] [SOURCES file...] [LABELS label...])
#
# Builds tests/NAME_test from SOURCES, or from the .cpp files in the current folder, and runs it as
# one test. Labels: `slow` keeps it out of the quick subset; `threads` adds it to the TSan run.
function(farblock_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "USES;SOURCES;LABELS")
  if(NOT arg_SOURCES)
    file(GLOB arg_SOURCES CONFIGURE_DEPENDS *.cpp)
  endif()
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${arg_USES} test_support)
  target_precompile_headers(${name}_test REUSE_FROM test_support)
  target_compile_options(${name}_test PRIVATE -fPIC)
  set_target_properties(${name}_test PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES LABELS "${arg_LABELS}" TIMEOUT 600
    ENVIRONMENT UCX_NET_DEVICES=lo)
  if("threads" IN_LIST arg_LABELS)
    add_dependencies(threaded_suites ${name}_test)
  endif()
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
