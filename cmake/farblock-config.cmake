# find_package(farblock) gives the targets farblock::farblock and farblock::fabric.
include(CMakeFindDependencyMacro)
# Only the C++ headers need it.
if(CMAKE_CXX_COMPILER_LOADED)
  find_dependency(tl-expected)
else()
  find_package(tl-expected QUIET)
endif()
if(NOT TARGET farblock::farblock)
  include(${CMAKE_CURRENT_LIST_DIR}/farblock-targets.cmake)
  if(TARGET tl::expected)
    set_property(TARGET farblock::farblock APPEND PROPERTY INTERFACE_LINK_LIBRARIES tl::expected)
  endif()
endif()
