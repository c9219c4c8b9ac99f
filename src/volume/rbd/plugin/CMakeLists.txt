# libfarblock-rbd.so, so that farblock starts without Ceph's libraries. It has its own copy of the
# os layer, and needs nothing of the volume layer but headers.
find_path(RBD_INCLUDE_DIR rbd/librbd.h)
find_library(RBD_LIBRARY rbd)
find_library(RADOS_LIBRARY rados)
if(NOT RBD_INCLUDE_DIR OR NOT RBD_LIBRARY OR NOT RADOS_LIBRARY)
  message(STATUS "rbd: volumes are left out; they need librbd-dev")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(farblock-rbd MODULE ${sources})
target_include_directories(farblock-rbd PRIVATE ${PROJECT_BINARY_DIR}/layers/volume)
target_include_directories(farblock-rbd SYSTEM PRIVATE ${RBD_INCLUDE_DIR})
target_link_libraries(farblock-rbd PRIVATE farblock_block PkgConfig::xxhash ${RBD_LIBRARY}
                      ${RADOS_LIBRARY})
target_link_options(farblock-rbd PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic)
if(FARBLOCK_SANITIZE MATCHES undefined)
  # This check needs Volume's type information, which is only in the program.
  target_compile_options(farblock-rbd PRIVATE -fno-sanitize=vptr)
endif()
install(TARGETS farblock-rbd LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/farblock)
