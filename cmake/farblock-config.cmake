# find_package(farblock) gives the targets farblock::farblock and farblock::fabric.
include(CMakeFindDependencyMacro)
find_dependency(tl-expected)
include(${CMAKE_CURRENT_LIST_DIR}/farblock-targets.cmake)
