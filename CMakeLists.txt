cmake_minimum_required(VERSION 3.25)
project(farblock VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Remote disks at close to the speed of the link")

option(FARBLOCK_TESTS "Build the tests, the examples and the benchmarks' programs" OFF)
option(FARBLOCK_WERROR "Treat warnings as errors" OFF)
set(FARBLOCK_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize= takes them")

include(GNUInstallDirs)
include(cmake/layers.cmake)

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(tl-expected REQUIRED)

# Bottom layer first.
foreach(layer os fabric virtio volume protocol target initiator bridge service tools cli)
  if(EXISTS ${PROJECT_SOURCE_DIR}/src/${layer}/CMakeLists.txt)
    add_subdirectory(src/${layer})
  endif()
endforeach()
include(cmake/library.cmake)
include(cmake/install.cmake)

if(FARBLOCK_TESTS)
  enable_testing()
  foreach(folder examples bench tests)
    if(EXISTS ${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt)
      add_subdirectory(${folder})
    endif()
  endforeach()
endif()
