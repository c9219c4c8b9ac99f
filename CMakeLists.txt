cmake_minimum_required(VERSION 3.25)
project(farblock VERSION 0.2.0 LANGUAGES CXX
        DESCRIPTION "Remote disks at close to the speed of the link")

option(FARBLOCK_PROGRAM "Build the program as well as the library" ${PROJECT_IS_TOP_LEVEL})
option(FARBLOCK_PYTHON "Build the Python package, if Python and pybind11 are there"
       ${PROJECT_IS_TOP_LEVEL})
option(FARBLOCK_TESTS "Build the tests, the examples and the benchmarks' programs" OFF)
option(FARBLOCK_WERROR "Treat warnings as errors" OFF)
set(FARBLOCK_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize= takes them")

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11
   OR CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14)
  message(FATAL_ERROR "farblock needs GCC 11 or Clang 14, or later, and this is "
          "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}; choose another with CXX=")
endif()

include(GNUInstallDirs)
include(cmake/layers.cmake)

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(fmt 8.1 REQUIRED)
find_package(tl-expected 1.0 REQUIRED)

# Bottom layer first.
foreach(layer os block net fabric virtio protocol initiator capi)
  add_subdirectory(src/${layer})
endforeach()
include(cmake/library.cmake)
include(cmake/install.cmake)

if(FARBLOCK_PROGRAM)
  foreach(layer volume export target local bridge service tools cli)
    add_subdirectory(src/${layer})
  endforeach()
  add_subdirectory(packaging)
  add_subdirectory(plugins/nbdkit)
endif()

if(FARBLOCK_PYTHON)
  add_subdirectory(python)
endif()

if(FARBLOCK_TESTS)
  enable_language(C)  # For the users of the C API. The library itself is all C++.
  enable_testing()
  foreach(folder examples bench tests)
    add_subdirectory(${folder})
  endforeach()
endif()
